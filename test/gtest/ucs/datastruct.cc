/* Lists, callback queues, pools, id tables and hash tables. */
#include "helpers.h"

#include <ucs/datastruct/callbackq.h>

extern "C" {
#include <ucs/datastruct/hash.h>
#include <ucs/datastruct/idtable.h>
}

#include <atomic>
#include <set>
#include <thread>

TEST(List, KeepsOrderThroughSplicesAndRemovals)
{
    struct Item {
        char name;
        ucs_list_link_t link;
    } items[] = {{'a', {}}, {'b', {}}, {'c', {}}, {'d', {}}}, *item, *next;
    UCS_LIST_HEAD(list);
    UCS_LIST_HEAD(other);
    std::string order;

    ucs_list_add_tail(&list, &items[1].link);
    ucs_list_add_head(&list, &items[0].link);
    ucs_list_splice_tail(&list, &other);
    ucs_list_add_tail(&other, &items[2].link);
    ucs_list_add_tail(&other, &items[3].link);
    ucs_list_splice_tail(&list, &other);
    EXPECT_EQ(ucs_list_length(&list), 4u);
    EXPECT_EQ(ucs_list_extract_head(&list, Item, link), &items[0]);
    ucs_list_for_each_safe (item, next, &list, link) {
        order += item->name;
        ucs_list_del(&item->link);
        item->link = {};
    }
    EXPECT_EQ(order, "bcd");
    EXPECT_TRUE(ucs_list_is_empty(&list));
}

class CallbackQueue : public testing::Test
{
protected:
    using Action = std::function<void()>;

    void SetUp() override
    {
        ASSERT_EQ(ucs_callbackq_init(&queue), UCS_OK);
    }
    void TearDown() override
    {
        ucs_callbackq_cleanup(&queue);
    }
    static unsigned run(void *action)
    {
        (*static_cast<Action *>(action))();
        return 1;
    }

    ucs_callbackq_t queue;
};

TEST_F(CallbackQueue, RunsEachCallbackOnceBeyondTheFastArray)
{
    Action nothing = [] {};
    std::vector<int> ids;

    for (unsigned count = 1; count <= 20; count++) {
        ids.push_back(ucs_callbackq_add(&queue, run, &nothing));
        EXPECT_EQ(ucs_callbackq_dispatch(&queue), count);
    }
    for (unsigned left = 20; left-- > 0;) {
        EXPECT_EQ(ucs_callbackq_remove(&queue, ids[left * 7 % 20]), &nothing);
        EXPECT_EQ(ucs_callbackq_dispatch(&queue), left);
    }
    EXPECT_EQ(queue.fast_elems[0].cb, nullptr);
}

TEST_F(CallbackQueue, ACallbackRemovesItselfAndOthers)
{
    for (auto remove : {ucs_callbackq_remove, ucs_callbackq_remove_safe}) {
        std::vector<int> ids(10);
        Action remove_all = [&] {
            for (int id : ids) {
                remove(&queue, id);
            }
        };
        for (int &id : ids) {
            id = ucs_callbackq_add(&queue, run, &remove_all);
        }
        EXPECT_EQ(ucs_callbackq_dispatch(&queue), 1u);
        EXPECT_EQ(queue.fast_elems[0].cb, nullptr);
    }
}

TEST_F(CallbackQueue, OneShotsRunInOrderUnlessCancelled)
{
    std::string order;
    Action a = [&] { order += 'a'; }, b = [&] { order += 'b'; };
    Action again = [&] {
        order += '+';
        ucs_callbackq_add_oneshot(&queue, nullptr, run, &again);
    };

    for (Action *action : {&a, &b, &again, &a}) {
        ucs_callbackq_add_oneshot(&queue, &order, run, action);
    }
    ucs_callbackq_add_oneshot(&queue, nullptr, run, &b);
    ucs_callbackq_remove_oneshot(
        &queue, &order,
        [](const ucs_callbackq_elem_t *elem, void *arg) -> int { return elem->arg == arg; }, &b);
    ucs_callbackq_dispatch(&queue);
    EXPECT_EQ(order, "a+ab");
    ucs_callbackq_dispatch(&queue);
    EXPECT_EQ(order, "a+ab+");
}

TEST_F(CallbackQueue, AnotherThreadAddsAndRemoves)
{
    std::atomic<int> calls{0};
    std::atomic<bool> done{false};
    Action count = [&] { calls++; };
    int oneshots = 0;
    Action oneshot = [&] { oneshots++; };

    std::thread other([&] {
        for (int i = 0; i < 200; i++) {
            int before = calls, id = ucs_callbackq_add_safe(&queue, run, &count);
            ucs_callbackq_add_oneshot(&queue, nullptr, run, &oneshot);
            EXPECT_TRUE(eventually([&] { return calls > before; }));
            ucs_callbackq_remove_safe(&queue, id);
        }
        done = true;
    });
    while (!done) {
        ucs_callbackq_dispatch(&queue);
    }
    other.join();
    ucs_callbackq_dispatch(&queue);
    EXPECT_EQ(oneshots, 200);
    EXPECT_EQ(queue.fast_elems[0].cb, nullptr);
}

TEST(IdTable, AStaleIdFindsNothing)
{
    ucs_idtable_t table = {};
    uint64_t ids[300];

    EXPECT_EQ(ucs_idtable_find(&table, 0), nullptr);
    for (uint64_t &id : ids) {
        id = ucs_idtable_add(&table, &id);
    }
    for (uint64_t &id : ids) {
        EXPECT_EQ(ucs_idtable_find(&table, id), &id);
        ucs_idtable_remove(&table, id);
        EXPECT_NE(ucs_idtable_add(&table, &table), id);
        EXPECT_EQ(ucs_idtable_find(&table, id), nullptr);
    }
    EXPECT_EQ(ucs_idtable_find(&table, 0), nullptr);
    ucs_idtable_cleanup(&table);
}

TEST(Hash, EqualKeysComeOutOldestFirstAcrossGrowth)
{
    std::vector<ucs_hash_node_t> nodes(1000);
    ucs_hash_t hash;

    ucs_hash_init(&hash);
    for (size_t i = 0; i < nodes.size(); i++) {
        ucs_hash_add(&hash, &nodes[i], i % 10, i % 7);
    }
    for (size_t i = 0; i < nodes.size(); i++) {
        ASSERT_EQ(ucs_hash_find(&hash, i % 10, i % 7), &nodes[i]);
        ucs_hash_remove(&hash, &nodes[i]);
    }
    EXPECT_EQ(ucs_hash_find(&hash, 0, 0), nullptr);
    ucs_hash_cleanup(&hash);
}
