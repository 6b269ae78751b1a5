/* The forced protocols of harness.h, and the check that they have moved the data. */
#include "harness_protocol.h"

#include <fnmatch.h>
#include <map>
#include <set>

const Protocol EAGER = {"eager", {{"RNDV_THRESH", "inf"}}, "egr/*", "rndv/*"};
const Protocol RNDV_AM = {
    "rndv_am", {{"RNDV_THRESH", "0"}, {"RNDV_SCHEME", "am"}}, "rndv/am/*", "@(egr|rndv)/*"};
const Protocol RNDV_GET = {"rndv_get",
                           {{"RNDV_THRESH", "0"}, {"RNDV_SCHEME", "get_zcopy"}},
                           "rndv/get/*",
                           "@(egr|rndv)/*"};
const Protocol RNDV_PUT = {"rndv_put",
                           {{"RNDV_THRESH", "0"}, {"RNDV_SCHEME", "put_zcopy"}},
                           "rndv/put/*",
                           "@(egr|rndv)/*"};
const Protocol RNDV_BOTH = {
    "rndv_both", {{"RNDV_THRESH", "0"}, {"RNDV_SCHEME", "both"}}, "rndv/both/*", "@(egr|rndv)/*"};
const Protocol RMA_COPY = {
    "rma_copy", {{"ZCOPY_THRESH", "inf"}}, "@(put|get)/*bcopy", "@(put|get)/*zcopy"};
const Protocol RMA_ZCOPY = {
    "rma_zcopy", {{"ZCOPY_THRESH", "1"}}, "@(put|get)/*zcopy", "@(put|get)/*@(bcopy|short)"};

using Counts = std::map<std::string, uint64_t>;

/* For each protocol that the running test has forced, the transfers of the nodes that have gone. */
static std::map<std::string, std::pair<Protocol, Counts>> forced;
static std::set<std::string> allowed_rivals;

Protocol Protocol::refused() const
{
    return {label, settings, RNDV_AM.name, rivals};
}

Transport Transport::with(const Protocol &forced) const
{
    Transport result = with(forced.settings);
    result.label += std::string("_") + forced.label;
    result.protocol = forced;
    return result;
}

Transports forcing(const Protocol &protocol, const Lines &names)
{
    Transports list;
    for (const Transport &transport : only(names)) {
        list.push_back(transport.with(protocol));
    }
    return list;
}

/* rc_verbs is left out, since its protocols are those of rc_mlx5. */
static Lines with_messages()
{
    return {"self", "shm", "cma", "tcp", "rc_mlx5"};
}

static Transports zero_copy_rendezvous()
{
    const Lines names = {"self", "cma", "rc_mlx5"};
    return forcing(RNDV_GET, names) + forcing(RNDV_PUT, names) + forcing(RNDV_BOTH, {"cma"});
}

Transports forced_eager()
{
    return forcing(EAGER, with_messages());
}

Transports forced_rendezvous()
{
    return forcing(RNDV_AM, with_messages()) + zero_copy_rendezvous();
}

/* Only cma and a NIC have a choice, and cma chooses zero copy at every size. */
Transports forced_rma()
{
    return forcing(RMA_COPY, {"cma", "rc_mlx5"}) + forcing(RMA_ZCOPY, {"rc_mlx5"});
}

Transports foreign_rendezvous()
{
    Transports refused = zero_copy_rendezvous();
    for (Transport &transport : refused) {
        transport.protocol = transport.protocol.value_or(RNDV_AM).refused();
    }
    return foreign(forcing(RNDV_AM, with_messages()), {BOTH}) + foreign(refused, {ORIGIN, TARGET});
}

Transports every_message_protocol()
{
    return every_transport() + forced_eager() + forced_rendezvous() + foreign_transports() +
           foreign(forced_eager(), {BOTH}) + foreign_rendezvous();
}

static Counts counts_of(const Node &node)
{
    Counts counts;
    for (const std::string &line :
         printed([&](FILE *file) { ucp_worker_print_info(node.worker, file); })) {
        const size_t colon = line.find(": ");
        if (line.find(" transfers (") != std::string::npos) {
            const size_t start = line.rfind(' ', colon) + 1;
            counts[line.substr(start, colon - start)] += std::stoul(line.substr(colon + 2));
        }
    }
    return counts;
}

static uint64_t sum(const Counts &counts, const char *pattern, const char *except = "")
{
    uint64_t total = 0;
    for (const auto &[name, count] : counts) {
        const bool matches = fnmatch(pattern, name.c_str(), FNM_EXTMATCH) == 0 &&
                             fnmatch(except, name.c_str(), FNM_EXTMATCH) != 0;
        total += matches ? count : 0;
    }
    return total;
}

uint64_t transfers_by(const Node &node, const char *pattern)
{
    return sum(counts_of(node), pattern);
}

void allow_rivals_of(const std::vector<Protocol> &protocols)
{
    for (const Protocol &protocol : protocols) {
        allowed_rivals.insert(protocol.label);
    }
}

void note_transfers(const Node &node)
{
    if (node.protocol && !is_stock()) {
        auto &[protocol, total] = forced[node.protocol->label];
        protocol = *node.protocol;
        for (const auto &[name, count] : counts_of(node)) {
            total[name] += count;
        }
    }
}

void check_forced_protocols()
{
    for (const auto &[label, entry] : forced) {
        const auto &[protocol, counts] = entry;
        const bool has_rivals =
            allowed_rivals.count(label) == 0 && sum(counts, protocol.rivals, protocol.name) > 0;
        if ((sum(counts, protocol.name) == 0 || has_rivals) && !testing::Test::IsSkipped()) {
            ADD_FAILURE() << protocol.name << " should have moved the data, but the transfers were "
                          << testing::PrintToString(counts);
        }
    }
    forget_forced_protocols();
}

void forget_forced_protocols()
{
    forced.clear();
    allowed_rivals.clear();
}
