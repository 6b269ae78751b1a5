/* Names this machine as UCX does, so that a site's sections of ucx.conf apply where they did. */
#include <ucs/config/machine.h>
#include <ucs/config/value.h>

#include <stdlib.h>
#include <string.h>

/* On x86, the family and model of /proc/cpuinfo; on Arm, its implementer and part. */
static const struct {
    const char *name;
    uint16_t family, models[4]; /* a 0 after the first model is padding */
} ucs_cpu_models[] = {{"Nehalem", 6, {0x1a, 0x1e, 0x1f, 0x2e}},
                      {"Westmere", 6, {0x25, 0x2c, 0x2f}},
                      {"SandyBridge", 6, {0x2a, 0x2d}},
                      {"IvyBridge", 6, {0x3a, 0x3e}},
                      {"Haswell", 6, {0x3c, 0x3f, 0x45, 0x46}},
                      {"Broadwell", 6, {0x3d, 0x47, 0x4f, 0x56}},
                      {"Skylake", 6, {0x4e, 0x55, 0x5e}},
                      {"Icelake", 6, {0x6a, 0x6c, 0x7e}},
                      {"Emerald Rapids", 6, {0xcf}},
                      {"Naples", 0x17, {0x01, 0x29}},
                      {"Rome", 0x17, {0x31}},
                      {"Milan", 0x19, {0x00, 0x01}},
                      {"Genoa", 0x19, {0x11}},
                      {"Turin", 0x1a, {0x02, 0x11}},
                      {"Grace", 0x41, {0xd4f}},
                      {"FUJITSU-A64FX", 0x46, {0x001}},
                      {"FUJITSU-MONAKA", 0x46, {0x003}},
                      {"Vera", 0x4e, {0x010}}};

static long ucs_cpuinfo_number(const char *cpuinfo, const char *key)
{
    const char *at = strstr(cpuinfo, key);

    return at != NULL && (at = strchr(at, ':')) != NULL ? strtol(at + 1, NULL, 0) : -1;
}

static const char *ucs_machine_cpu(bool wants_vendor)
{
    char info[1024] = "";

    ucs_sys_read_file(info, sizeof(info), "/proc/cpuinfo");

    bool is_arm = strstr(info, "CPU implementer") != NULL;
    long family = ucs_cpuinfo_number(info, is_arm ? "CPU implementer" : "cpu family");
    long model = ucs_cpuinfo_number(info, is_arm ? "CPU part" : "model\t");

    if (wants_vendor && is_arm) {
        bool is_nvidia = family == 0x4e || (family == 0x41 && model == 0xd4f);
        return is_nvidia ? "Nvidia" : family == 0x46 ? "Fujitsu ARM" : "Generic ARM";
    }
    if (wants_vendor) {
        return strstr(info, "GenuineIntel")   ? "Intel"
               : strstr(info, "AuthenticAMD") ? "AMD"
                                              : "unknown";
    }
    for (size_t i = 0; i < ucs_array_size(ucs_cpu_models); i++) {
        for (int j = 0; j < 4 && ucs_cpu_models[i].family == family; j++) {
            if (ucs_cpu_models[i].models[j] == model && (model != 0 || j == 0)) {
                return ucs_cpu_models[i].name;
            }
        }
    }
    return is_arm ? "ARM 64-bit" : "unknown";
}

bool ucs_machine_fact(const char *name, char value[UCS_MACHINE_FACT_MAX])
{
    bool wants_vendor = ucs_text_is(name, "CPU vendor");

    if (wants_vendor || ucs_text_is(name, "CPU model")) {
        snprintf(value, UCS_MACHINE_FACT_MAX, "%s", ucs_machine_cpu(wants_vendor));
    } else if (!ucs_text_is(name, "Product name")) {
        return false;
    } else if (ucs_sys_read_file(value, UCS_MACHINE_FACT_MAX, "/sys/class/dmi/id/product_name") <
               0) {
        snprintf(value, UCS_MACHINE_FACT_MAX, "unknown");
    }
    return true;
}
