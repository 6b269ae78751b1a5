/*
 * The target for configuration. The first byte of input is a type, and the rest a value's text; or
 * it is beyond the types, and the rest is a ucx.conf.
 */
#include "fuzz.h"

#include <ucp/context/context.h>

/* A process reads its files once, and only from inside can that be done again. */
#include <ucs/config/file.c> /* NOLINT(bugprone-suspicious-include) */

#include <unistd.h>

#define CONF_FILE (UCS_SETTING_CURVE + 1)

static const char *const choices[] = {"auto", "get_zcopy", "put_zcopy", NULL};
static char folder[] = "conf.XXXXXX", path[sizeof(folder) + sizeof("/ucx.conf")];

/* What is printed must be taken back. */
static void try_value(ucs_setting_type_t type, const char *text)
{
    ucs_value_t value, copy;
    char *printed, brief[8];
    size_t length;

    if (ucs_value_parse(type, choices, text, &value) != UCS_OK) {
        return;
    }
    CHECK(ucs_value_clone(type, &value, &copy) == UCS_OK);
    ucs_value_release(type, &value);
    ucs_value_format(type, choices, &copy, brief, sizeof(brief));

    FILE *stream = open_memstream(&printed, &length);
    ucs_value_print(type, choices, &copy, stream);
    fclose(stream);
    ucs_value_release(type, &copy);
    if (ucs_value_parse(type, choices, printed, &value) != UCS_OK) {
        ucs_log_fatal_error("'%s' is printed as '%s', which is refused", text, printed);
    }
    ucs_value_release(type, &value);
    free(printed);
}

static void on_unused(const ucs_settings_unused_t *unused, void *arg)
{
    ucs_warn("%s %s", unused->name, unused->suggestion ?: "");
}

static void remove_folder(void)
{
    unlink(path);
    rmdir(folder);
}

/* A context reads the transports' settings and the lists of devices. It has no socket yet. */
static void try_context(void)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    ucp_config_t *config;

    if (ucp_config_read("MPI", NULL, &config) == UCS_OK) {
        if (ucp_init(&params, config, &context) == UCS_OK) {
            ucp_cleanup(context);
        }
        ucp_config_release(config);
    }
}

static void try_file(input_t text)
{
    const ucs_settings_table_t *const tables[] = {&ucp_settings_table};

    if (path[0] == '\0') {
        CHECK(mkdtemp(folder) != NULL);
        snprintf(path, sizeof(path), "%s/ucx.conf", folder);
        atexit(remove_folder);
    }
    unlink(path);
    FILE *file = fopen(path, "we");
    CHECK(file != NULL && fwrite(text.bytes, 1, text.length, file) == text.length);
    fclose(file);

    ucs_conf.file_count = 0;
    ucs_conf.is_read = true;
    ucs_conf.is_library_loaded = false; /* so that the warnings are tried too */
    ucs_config_file_read(folder);
    for (char *const *each = ucs_config_file_variables(); *each != NULL; each++) {
        CHECK(strchr(*each, '=') > *each && strpbrk(*each, "\r\n") == NULL);
    }
    try_context();
    ucs_settings_find_unused(&(ucs_settings_catalog_t){tables, 1, NULL}, "MPI", on_unused, NULL);
    ucs_config_file_forget();
}

static void config_run(input_t input)
{
    const unsigned type = take_number(&input, 1) % (CONF_FILE + 1);

    if (type == CONF_FILE) {
        try_file(input);
        return;
    }
    char *text = calloc(1, input.length + 1);
    CHECK(text != NULL);
    try_value(type, memcpy(text, input.bytes, input.length));
    free(text);
}

static void add_text(uint8_t type, const char *text)
{
    char seed[256] = {(char)type};

    add_seed(seed, stpcpy(seed + 1, text) - seed);
}

static void config_generate(void)
{
    static const char *const values[] = {
        "y",    "try",   "auto",    "inf",    "-7",   "0x7f", "1.5M",      "intra:1k,inter:auto",
        "10us", "1e300", "100Gbps", "12GB/s", "^a,b", "all",  "5000-5100", "64:9ns,1M:90us"};
    static const char *const files[] = {
        "# comment\nUCX_TLS=sm,tcp ; why\nexport MPI_UCX_RNDV_THRESH = '8k'\n",
        "UCX_TLS=\\tcp,ud:aux\nUCX_NET_DEVICES=lo[1-2],eth0:1\nUCX_TCP_PORT_RANGE=5-9\n",
        "UCX_TLS=^posix\nUCX_SHM_DEVICES=^memory\nUCX_PROTOS=*rndv*\nUCX_ATOMIC_MODE=cpu\n",
        "[Fast]\r\nCPU model=*\r\nCPU vendor=None\r\nUCX_ZCOPY_THRESH: 1M\r\n",
        "\xef\xbb\xbfUCX_TSL=\xe2\x80\x9crc\xe2\x80\x9d\nUCX_IB_GID_INDEX\xc2\xa0=3\nnonsense"};

    for (unsigned type = 0; type < CONF_FILE; type++) {
        for (size_t i = 0; i < ucs_array_size(values); i++) {
            add_text(type, values[i]);
        }
    }
    for (size_t i = 0; i < ucs_array_size(files); i++) {
        add_text(CONF_FILE, files[i]);
    }
}

const target_t config_target = {.name = "config", .run = config_run, .generate = config_generate};
