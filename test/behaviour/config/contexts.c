/* Makes a context for each prefix given, with one right and one misspelt change to its settings. */
#include <ucp/api/ucp.h>

int main(int argc, char **argv)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    ucp_config_t *config;

    for (int i = 1; i < argc; i++) {
        if (ucp_config_read(argv[i], NULL, &config) != UCS_OK ||
            ucp_config_modify(config, "RCVBUF", "1M") != UCS_OK ||
            ucp_config_modify(config, "TCP_SNDBUFF", "1M") != UCS_OK ||
            ucp_init(&params, config, &context) != UCS_OK) {
            return 1;
        }
        ucp_config_release(config);
        ucp_cleanup(context);
    }
    return 0;
}
