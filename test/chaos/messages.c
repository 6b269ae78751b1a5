/* Tagged messages, active messages and streams, against the ledger. */
#include "chaos.h"

#include <string.h>

/* A tag is a mark, the sender, a class, and the letter's number. */
#define TAG_MARK   (1ULL << 40)
#define TAG_SENDER (0xffULL << 32)
#define TAG_CLASS  (0xffULL << 24)
#define TAG_NUMBER 0xffffffULL

enum {
    CLASSES = 3,
    CLASS_LAST = CLASSES, /* of the message that ends a round; only a wildcard takes it */
    MAX_HEADER = 200,
    MAX_STREAM = PATTERN_SIZE / 2
};

/* Active messages whose data is yet to be fetched. */
static struct {
    op_t *op;
    void *data;
} unfetched[RANKS * MAX_LETTERS];
static unsigned unfetched_count;

static ucp_tag_t make_tag(int sender, unsigned class, unsigned number)
{
    return TAG_MARK | (ucp_tag_t)sender << 32 | class << 24 | number;
}

static const uint8_t *payload_of(const letter_t *letter)
{
    return pattern + (letter - ledger->letters[0][0]) * 131;
}

static const uint8_t *stream_of(int round, int sender, int receiver)
{
    return pattern + ((round * RANKS + sender) * RANKS + receiver) * 4099;
}

static unsigned number_of(const letter_t *letter)
{
    return (letter - ledger->letters[0][0]) % MAX_LETTERS;
}

static void on_letter_sent(op_t *op)
{
    op->letter->is_sent = op->status == UCS_OK;
    op->letter->is_withdrawn = op->is_excused && !op->link->own->is_harmed;
}

static op_t *new_letter(const char *name, link_t *link, letter_t content)
{
    const unsigned number = ledger->letter_counts[rank][link->peer];
    letter_t *letter = &ledger->letters[rank][link->peer][number];

    REQUIRE(number < MAX_LETTERS, "too many messages");
    *letter = content;
    letter->round = link->round;
    ledger->letter_counts[rank][link->peer]++;

    op_t *op = op_new(name, link, letter->length, payload_of(letter));
    op->letter = letter;
    op->on_done = on_letter_sent;
    return op;
}

static void send_tagged(link_t *link, size_t length, unsigned class)
{
    const bool is_sync = roll(4) == 0;
    op_t *op = new_letter(is_sync ? "sync send" : "send", link,
                          (letter_t){.length = length, .class = class});
    size_t count;
    void *data = op_data(op, &count);

    op->may_cancel = class != CLASS_LAST;
    op_start(op,
             (is_sync ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(
                 link->ep, data, count, make_tag(rank, class, number_of(op->letter)), &op->param));
}

void messages_send_tagged(link_t *link)
{
    const size_t length = roll_size();
    send_tagged(link, length, roll(CLASSES));
}

void messages_send_last(link_t *link)
{
    link->has_said_last = true;
    send_tagged(link, 0, CLASS_LAST);
}

/* The letter has arrived, and is this op's. */
static void take_letter(op_t *op, int sender, unsigned number, size_t length)
{
    REQUIRE(sender < RANKS && number < ledger->letter_counts[sender][rank],
            "message %u of rank %d was never sent", number, sender);
    letter_t *letter = op->letter = &ledger->letters[sender][rank][number];
    REQUIRE(letter->taker == NULL, "message %u of rank %d has arrived twice", number, sender);
    REQUIRE(letter->length == length, "message %u of rank %d has %zu bytes, not %u", number, sender,
            length, letter->length);
    letter->taker = op;
    op->link = &links[letter->round][sender];
    op->link->has_heard = true;
}

static void on_tagged_done(op_t *op)
{
    const ucp_tag_t tag = op->info.sender_tag;

    op->used = 0;
    if (tag == 0) {
        REQUIRE(op->status != UCS_OK, "a receive has completed with no message");
        return;
    }
    REQUIRE(((tag ^ op->tag) & op->mask) == 0, "a receive has got a tag that it did not ask for");
    take_letter(op, (tag & TAG_SENDER) >> 32, tag & TAG_NUMBER, op->info.length);
    op->link->has_heard_last |= op->letter->class == CLASS_LAST;
    op->is_excused = op->info.length > op->size && op->status == UCS_ERR_MESSAGE_TRUNCATED;
    op->used = op->info.length > op->size ? 0 : op->info.length;
    if (op->status == UCS_OK) {
        require_bytes("a tagged message", op->buffer, payload_of(op->letter), op->info.length);
    }
}

static void on_tagged(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *op)
{
    ((op_t *)op)->info = *info;
    op_complete(op, status);
}

static op_t *receive_tagged(ucp_tag_t tag, ucp_tag_t mask, size_t room, ucp_tag_message_h message)
{
    op_t *op = op_new("receive", NULL, room, NULL);
    size_t count;
    void *data = op_data(op, &count);

    op->is_tag_receive = op->may_cancel = true;
    op->tag = tag;
    op->mask = mask;
    op->on_done = on_tagged_done;
    op->param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    op->param.recv_info.tag_info = &op->info;
    op->param.cb.recv = on_tagged;
    op_start(op, message != NULL ? ucp_tag_msg_recv_nbx(worker, data, count, message, &op->param)
                                 : ucp_tag_recv_nbx(worker, data, count, tag, mask, &op->param));
    return op;
}

/* Anything, a sender's, those of one class of a sender's, or one of its latest. */
static ucp_tag_t roll_key(int sender, ucp_tag_t *mask)
{
    static const ucp_tag_t masks[] = {0, TAG_SENDER, TAG_SENDER | TAG_CLASS, UINT64_MAX};
    const unsigned count = ledger->letter_counts[sender][rank];
    const unsigned number = count - (count > 0 ? 1 + roll(count < 8 ? count : 8) : 0);
    const unsigned class = count > 0 ? ledger->letters[sender][rank][number].class : 0;

    *mask = masks[roll(COUNT_OF(masks))];
    return make_tag(sender, class % CLASSES, number);
}

void messages_receive_tagged(link_t *link)
{
    ucp_tag_t mask, tag = roll_key(link->peer, &mask);
    receive_tagged(tag, mask, roll(16) == 0 ? roll_size() : MAX_SIZE, NULL);
}

void messages_probe(link_t *link)
{
    ucp_tag_t mask, tag = roll_key(link->peer, &mask);
    const bool removes = roll(2);
    ucp_tag_recv_info_t info;

    ucp_tag_message_h message = ucp_tag_probe_nb(worker, tag, mask, removes, &info);
    if (message != NULL) {
        const op_t *op =
            receive_tagged(tag, mask, removes ? info.length : MAX_SIZE, removes ? message : NULL);
        REQUIRE(!op->is_done || op->info.sender_tag == info.sender_tag,
                "a receive has got another message than its probe saw");
    }
}

/* The id says the round and the sender. With no header, a message is the next one, and stays. */
void messages_send_active(link_t *link)
{
    static const uint32_t flags[] = {0, 0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV};
    const bool has_header = roll(3) > 0;
    op_t *op =
        new_letter("active message", link,
                   (letter_t){.length = roll_size(), .is_active = true, .has_header = has_header});
    uint32_t *header = take_zeros(MAX_HEADER);
    size_t count;
    void *data = op_data(op, &count);

    header[0] = number_of(op->letter);
    memcpy(header + 1, payload_of(op->letter), MAX_HEADER - sizeof(*header));
    op->may_cancel = has_header;
    op->param.flags = flags[roll(COUNT_OF(flags))];
    op_start(op,
             ucp_am_send_nbx(link->ep, link->round * RANKS + rank, header,
                             has_header ? sizeof(*header) + header[0] * 7 % (MAX_HEADER - 4) : 0,
                             data, count, &op->param));
}

static void on_active_done(op_t *op)
{
    if (op->status == UCS_OK) {
        require_bytes("an active message", op->buffer, payload_of(op->letter), op->size);
    }
}

static void on_data(void *request, ucs_status_t status, size_t length, void *op)
{
    ((op_t *)op)->info.length = length;
    op_complete(op, status);
}

static void fetch_active(op_t *op, void *descriptor)
{
    size_t count;
    void *data = op_data(op, &count);

    op->param.cb.recv_am = on_data;
    op_start(op, ucp_am_recv_data_nbx(worker, descriptor, data, count, &op->param));
}

void messages_fetch_active(link_t *link)
{
    if (unfetched_count > 0) {
        unfetched_count--;
        fetch_active(unfetched[unfetched_count].op, unfetched[unfetched_count].data);
    }
}

static unsigned number_active(const link_t *link, const void *header, size_t header_length)
{
    const letter_t *letters = ledger->letters[link->peer][rank];
    uint32_t number = link->next_active;

    if (header_length > 0) {
        memcpy(&number, header, sizeof(number));
        REQUIRE(number >= link->next_active && number < MAX_LETTERS,
                "active message %u of rank %d is out of order", number, link->peer);
        require_bytes("a header", (const uint8_t *)header + sizeof(number),
                      payload_of(&letters[number]), header_length - sizeof(number));
        return number;
    }
    while (number < MAX_LETTERS && !(letters[number].is_active && !letters[number].has_header &&
                                     (int)letters[number].round == link->round)) {
        number++;
    }
    return number;
}

static ucs_status_t on_active(void *arg, const void *header, size_t header_length, void *data,
                              size_t length, const ucp_am_recv_param_t *param)
{
    link_t *link = arg;
    const unsigned number = number_active(link, header, header_length);
    const bool is_rndv = param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
    const bool may_keep = is_rndv || (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA);
    op_t *op = op_new("fetch", link, length, may_keep ? NULL : data);

    op_clock++;
    link->next_active = number + 1;
    take_letter(op, link->peer, number, length);
    op->on_done = on_active_done;
    if (!may_keep) {
        op_complete(op, UCS_OK);
        return UCS_OK;
    }
    if (is_rndv && roll(2)) {
        fetch_active(op, data);
    } else {
        unfetched[unfetched_count].op = op;
        unfetched[unfetched_count++].data = data;
    }
    return UCS_INPROGRESS;
}

void messages_init(void)
{
    for (unsigned id = 0; id < ROUNDS * RANKS; id++) {
        ucp_am_handler_param_t param = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                      UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                        .id = id,
                                        .cb = on_active,
                                        .arg = &links[id / RANKS][id % RANKS]};
        REQUIRE(ucp_worker_set_am_recv_handler(worker, &param) == UCS_OK, "no handler");
    }
}

void messages_send_stream(link_t *link)
{
    /* A small budget makes a round trip of every few KiB. */
    const size_t start = link->own->streamed,
                 length = roll_size() % (plan.is_tight ? 50000 : MAX_SIZE);

    if (start + length <= MAX_STREAM) {
        op_t *op =
            op_new("stream send", link, length, stream_of(link->round, rank, link->peer) + start);
        size_t count;
        void *data = op_data(op, &count);
        link->own->streamed += length;
        op_start(op, ucp_stream_send_nbx(link->ep, data, count, &op->param));
    }
}

static void take_stream(link_t *link, const uint8_t *bytes, size_t length)
{
    REQUIRE(link->stream_read + length <= link->theirs->streamed,
            "the stream from rank %d is longer than what was sent", link->peer);
    require_bytes("a stream", bytes, stream_of(link->round, link->peer, rank) + link->stream_read,
                  length);
    link->stream_read += length;
}

/* A receive that is cut short says how much it has had. */
static void on_stream_done(op_t *op)
{
    REQUIRE(op->status != UCS_OK || op->info.length == op->size ||
                (op->info.length > 0 && op->param.flags == 0),
            "a receive of %zu bytes of a stream has got %zu", op->size, op->info.length);
    take_stream(op->link, op->buffer, op->used = op->info.length);
    op->is_excused |= op->link->ep == NULL && op->status == UCS_ERR_CANCELED;
    op->link->stream_receives--;
}

static void receive_stream(link_t *link, size_t size, uint32_t flags)
{
    op_t *op = op_new("stream receive", link, size, NULL);
    size_t count;
    void *data = op_data(op, &count);

    link->stream_receives++;
    op->may_cancel = true;
    op->on_done = on_stream_done;
    op->param.flags = flags;
    op->param.cb.recv_stream = on_data;
    op_start(op, ucp_stream_recv_nbx(link->ep, data, count, &op->info.length, &op->param));
}

void messages_receive_stream(link_t *link)
{
    const size_t size = 1 + roll_size();
    size_t length;

    if (link->stream_receives > 0 || roll(3) > 0) {
        receive_stream(link, size, roll(2) ? UCP_STREAM_RECV_FLAG_WAITALL : 0);
        return;
    }
    ucs_status_ptr_t data = ucp_stream_recv_data_nb(link->ep, &length);
    if (UCS_PTR_IS_PTR(data)) {
        take_stream(link, data, length);
        ucp_stream_data_release(link->ep, data);
    }
}

/* Takes whatever may come, so that no sender waits for us. */
void messages_serve(void)
{
    static const op_t *wildcard;

    while (wildcard == NULL || wildcard->is_done) {
        wildcard = receive_tagged(0, 0, MAX_SIZE, NULL);
    }
    while (unfetched_count > 0) {
        messages_fetch_active(NULL);
    }
    for (link_t *link = links[this_round]; link < links[this_round] + RANKS; link++) {
        if (link->ep != NULL && !link->handler_ran && link->stream_receives == 0) {
            receive_stream(link, MAX_SIZE, 0);
        }
    }
}

/* Once every send has completed: what was sent ahead of a last message that came must come too. */
bool messages_are_all_here(const link_t *link)
{
    const letter_t *letters = ledger->letters[link->peer][rank];

    for (unsigned i = 0; link->has_heard_last && i < ledger->letter_counts[link->peer][rank]; i++) {
        const letter_t *letter = &letters[i];
        if ((int)letter->round == link->round && letter->is_sent &&
            (letter->taker == NULL || !letter->taker->is_done)) {
            return false;
        }
    }
    return true;
}

static bool would_take(const op_t *receive, int sender, const letter_t *letter)
{
    return !letter->is_active &&
           ((make_tag(sender, letter->class, number_of(letter)) ^ receive->tag) & receive->mask) ==
               0;
}

static void require_order_of(int sender, const letter_t *letter)
{
    const op_t *taker = letter->taker;

    /* The receive must not have passed over an older message, */
    for (const letter_t *older = ledger->letters[sender][rank]; older < letter; older++) {
        REQUIRE(older->round != letter->round || older->taker < taker ||
                    !would_take(taker, sender, older),
                "message %u of rank %d has overtaken message %u", number_of(letter), sender,
                number_of(older));
    }

    /* nor the message an older receive. */
    for (const op_t *older = ops; older < taker; older++) {
        REQUIRE(!older->is_tag_receive || older->letter != NULL ||
                    older->cancel_time < taker->done_time || !would_take(older, sender, letter),
                "message %u of rank %d has passed over an older receive", number_of(letter),
                sender);
    }
}

void messages_require_order(void)
{
    for (int sender = 0; sender < RANKS; sender++) {
        for (unsigned i = 0; i < ledger->letter_counts[sender][rank]; i++) {
            const letter_t *letter = &ledger->letters[sender][rank][i];
            REQUIRE(letter->taker == NULL || !letter->is_withdrawn,
                    "message %u of rank %d was cancelled, yet has arrived", i, sender);
            if (letter->taker != NULL && !letter->is_active) {
                require_order_of(sender, letter);
            }
        }
    }
}
