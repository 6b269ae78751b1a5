/* test_gpu [CASE/TRANSPORT]: runs one case, or lists them all. Exits with 77 for a skip. */
#include "gpu.h"

#define MAX_CASES 64

unsigned transport;

static const struct {
    unsigned flag;
    const char *name, *tls;
} transports[] = {
    {IPC, "ipc", "sm,cuda"}, {SHM, "shm", "sm,cuda_copy"}, {TCP, "tcp", "tcp,cuda_copy"}};

static struct test_case {
    const char *name;
    void (*function)(void);
    unsigned flags;
} cases[MAX_CASES], *chosen;
static unsigned case_count;

void add_case(const char *name, void (*function)(void), unsigned flags)
{
    EXPECT(case_count < MAX_CASES);
    cases[case_count++] = (struct test_case){name, function, flags};
}

static void run_side(void)
{
    if (!(chosen->flags & BARE)) {
        use_gpu(0);
        open_ucp(chosen->flags & HANDLES_ERRORS);
    }
    chosen->function();
    close_ucp();
    EXPECT_THAT(take_lines(NULL), ==, 0);
    release_gpus();
    expect_no_leak();
}

static int run_case(void)
{
    if ((chosen->flags & NEEDS_MODEL) && (!load_driver() || model == NULL)) {
        skip("it needs the software driver");
    }
    if (chosen->flags & ALONE) {
        chosen->function();
        return EXIT_SUCCESS;
    }
    return run_pair(run_side);
}

int main(int argc, char **argv)
{
    char name[200];

    for (chosen = cases; chosen < cases + case_count; chosen++) {
        for (unsigned i = 0; i < COUNT_OF(transports); i++) {
            transport = chosen->flags & transports[i].flag;
            snprintf(name, sizeof(name), "%s/%s", chosen->name, transports[i].name);
            if (transport != 0 && argc < 2) {
                puts(name);
            } else if (transport != 0 && strcmp(name, argv[1]) == 0) {
                setenv("UCX_TLS", transports[i].tls, true);
                setenv("UCX_NET_DEVICES", "lo", true);
                return run_case();
            }
        }
    }
    if (argc >= 2) {
        fprintf(stderr, "there is no case %s\n", argv[1]);
    }
    return argc < 2 ? 0 : 2;
}
