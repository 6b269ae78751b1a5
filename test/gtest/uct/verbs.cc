/* What is particular to rc_verbs. */
#include "rc.h"

namespace
{
using Verbs = Rc;

decltype(ibv_context_ops::post_send) real_post_send;

ibv_context_ops &ops_of(const Domain &domain)
{
    return verbs_of(domain)->context.ops;
}
} // namespace

TEST_P(Verbs, ItsEstimatesAreALittleWorseThanThoseOfRcMlx5)
{
    const Node direct(RC_MLX5);
    EXPECT_GT(a->attr.overhead, direct.attr.overhead);
    EXPECT_LT(a->attr.overhead, 2 * direct.attr.overhead);
    EXPECT_LT(a->attr.priority, direct.attr.priority);
    EXPECT_EQ(a->attr.cap.flags, direct.attr.cap.flags);
}

TEST_P(Verbs, ItWorksWithLittleOrNoInlineData)
{
    for (size_t limit : {0, 20}) {
        open({{"TX_MAX_INLINE", std::to_string(limit)}});
        EXPECT_EQ(limit, a->attr.cap.am.max_short);
        EXPECT_EQ(limit > 0, a->has(UCT_IFACE_FLAG_AM_SHORT));
        mix(30);
    }
}

TEST_P(Verbs, ADeviceWithoutSharedReceiveQueuesIsNotOffered)
{
    Domain domain(RC_VERBS);
    const auto is_offered = [&] {
        uct_tl_resource_desc_t *list;
        unsigned count, found = 0;
        check(uct_md_query_tl_resources(domain.md, &list, &count));
        for (unsigned i = 0; i < count; i++) {
            found += std::string(list[i].tl_name) == RC_VERBS.name;
        }
        uct_release_tl_resource_list(list);
        return found > 0;
    };
    EXPECT_TRUE(is_offered());
    ((uct_ib_md_t *)domain.md)->limits.max_srq = 0;
    EXPECT_FALSE(is_offered());
}

/* If the second put were posted, its completion would wrongly acknowledge the first too. */
TEST_P(Verbs, ARefusedPostEndsTheConnectionAndNothingFollowsIt)
{
    connect();
    Region source(*a, pattern(KiB, 1)), target(*b, blank(KiB));
    Completion comps[2];
    real_post_send =
        std::exchange(ops_of(*a).post_send, [](ibv_qp *qp, ibv_send_wr *wr, ibv_send_wr **bad) {
            return wr->opcode == IBV_WR_RDMA_WRITE && wr->sg_list->length == 1
                       ? EINVAL
                       : real_post_send(qp, wr, bad);
        });
    EXPECT_EQ(UCS_INPROGRESS, put(ep, source, target, 1, &comps[0]));
    EXPECT_EQ(UCS_INPROGRESS, put(ep, source, target, KiB, &comps[1]));

    EXPECT_PRED2(contains, expect_failure(UCS_ERR_IO_ERROR), "cannot post a put: Invalid argument");
    for (const Completion &comp : comps) {
        EXPECT_EQ(1U, comp.calls);
        EXPECT_EQ(UCS_ERR_IO_ERROR, comp.status);
    }
    EXPECT_BYTES(blank(KiB), target.content());
}

RUN_ON(Verbs, RC_VERBS);
