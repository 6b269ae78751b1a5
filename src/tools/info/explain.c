/* ucx_info --explain: has an endpoint say how it would choose a protocol. */
#include <tools/info/info.h>

#include <ucp/api/ucpx.h>

/* The tool also runs on UCX itself. */
#pragma weak ucpx_ep_explain

static void info_explain(ucp_ep_h ep, FILE *stream)
{
    const char *operation = info_option("explain"), *text = info_second_word();
    size_t size;

    if (ucs_size_from_text(text, &size) != UCS_OK || size >= UCS_SIZE_AUTO) {
        info_fail("--explain: expected a size such as 100 or 64k, not '%s'", text);
    }
    if (ucpx_ep_explain(ep, operation, size, stream) != UCS_OK) {
        info_fail("--explain does not take '%s'; see -h", operation);
    }
}

void info_print_explanation(void)
{
    if (ucpx_ep_explain == NULL) {
        info_fail("--explain needs Laneway's library, and %s is loaded", info_library_path());
    }
    info_show_endpoint(info_explain);
}
