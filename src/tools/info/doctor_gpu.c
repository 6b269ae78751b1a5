/* The checks of GPUs: the CUDA driver, the transports, peer access and GPUDirect RDMA. */
#include <tools/info/doctor.h>

#include <tools/domains.h>

#include <ucs/sys/sys.h>
#include <uct/cuda/driver.h>
#include <uct/ext.h>

#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#define DOCTOR_PCI_NVIDIA  0x10de
#define DOCTOR_PCI_DISPLAY 0x03 /* the class's top byte */

/* Whether the PCI bus has an NVIDIA GPU. It shows there whether or not a driver works. */
static bool doctor_host_has_gpu(void)
{
    char pattern[PATH_MAX];
    bool has_gpu = false;
    glob_t found = {0};

    snprintf(pattern, sizeof(pattern), "%s/bus/pci/devices/*", getenv("SYSFS_PATH") ?: "/sys");
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        long vendor = 0, class = 0;

        ucs_sys_read_number(&vendor, "%s/vendor", found.gl_pathv[i]);
        ucs_sys_read_number(&class, "%s/class", found.gl_pathv[i]);
        has_gpu |= vendor == DOCTOR_PCI_NVIDIA && class >> 16 == DOCTOR_PCI_DISPLAY;
    }
    globfree(&found);
    return has_gpu;
}

/* Clusters put the driver or its stub on hosts with no GPU too, where nothing is wrong. */
static void doctor_explain_driver(const char *load_error, const uct_cuda_fault_t *fault)
{
    Dl_info driver = {.dli_fname = "libcuda.so.1"};

    if (!doctor_host_has_gpu()) {
        doctor_find(DOCTOR_OK, "this host has no NVIDIA GPU");
    } else if (load_error != NULL) {
        doctor_find(DOCTOR_WARNING, "this host has one, but the CUDA driver does not load: %s",
                    load_error);
        doctor_cure(
            "if jobs should use it, install NVIDIA's driver, or give the container --gpus all");
    } else if (fault->result == UCT_CUDA_ERROR_STUB_LIBRARY) {
        dladdr(uct_cuda.cuInit, &driver);
        doctor_find(DOCTOR_PROBLEM, "%s is the toolkit's stub, not the CUDA driver",
                    driver.dli_fname);
        doctor_cure("take its folder out of LD_LIBRARY_PATH; it is only for linking");
    } else if (fault->result == UCT_CUDA_ERROR_NO_DEVICE) {
        doctor_find(DOCTOR_WARNING,
                    "this host has one, but the CUDA driver shows none to this process");
        doctor_cure("if jobs should use it, check CUDA_VISIBLE_DEVICES, and ask the batch system "
                    "or the container for a GPU");
    } else {
        doctor_find(DOCTOR_PROBLEM, "%s fails: %s (%d)", fault->function,
                    uct_cuda_result_text(fault->result), fault->result);
        doctor_cure("see what nvidia-smi says; after an update of the driver, reboot");
    }
}

/* Returns the number of GPUs that the driver offers. */
static int doctor_check_driver(void)
{
    uct_cuda_fault_t fault = {.result = UCT_CUDA_ERROR_NO_DEVICE};
    char text[PATH_MAX] = "";
    int count = 0, device;

    if (!uct_cuda_load()) {
        snprintf(text, sizeof(text), "%s", dlerror());
        doctor_explain_driver(text, NULL);
        return 0;
    }
    if (!UCT_CUDA_TRY(&fault, cuInit, 0) || !UCT_CUDA_TRY(&fault, cuDeviceGetCount, &count) ||
        count == 0) {
        doctor_explain_driver(NULL, &fault);
        return 0;
    }
    if (uct_cuda.cuDeviceGet(&device, 0) == UCT_CUDA_SUCCESS) {
        uct_cuda.cuDeviceGetName(text, sizeof(text), device);
    }
    doctor_find(DOCTOR_OK, "the CUDA driver shows %d; the first is %s", count, text);
    return count;
}

static bool doctor_gpu_reaches(int from, int to)
{
    int device, peer, can = false;

    return uct_cuda.cuDeviceGet(&device, from) == UCT_CUDA_SUCCESS &&
           uct_cuda.cuDeviceGet(&peer, to) == UCT_CUDA_SUCCESS &&
           uct_cuda.cuDeviceCanAccessPeer(&can, device, peer) == UCT_CUDA_SUCCESS && can;
}

static void doctor_check_peer_access(int count)
{
    int apart = 0, first[2] = {0};

    doctor_begin("peer access", NULL);
    for (int a = 0; a < count; a++) {
        for (int b = a + 1; b < count; b++) {
            if (!(doctor_gpu_reaches(a, b) && doctor_gpu_reaches(b, a)) && apart++ == 0) {
                first[0] = a;
                first[1] = b;
            }
        }
    }
    if (apart == 0) {
        return doctor_find(DOCTOR_OK, "each GPU can map the memory of every other");
    }
    doctor_find(DOCTOR_WARNING,
                "%d of %d pairs of GPUs, such as %d and %d, lack it, so their data goes through "
                "host memory",
                apart, count * (count - 1) / 2, first[0], first[1]);
    doctor_cure("give a job GPUs that nvidia-smi topo -p2p r shows as connected");
}

typedef struct {
    const char *chosen;
    void *buffer;
    unsigned adapters;
} doctor_direct_t;

static bool doctor_uses_rdma(const tools_domain_t *domain, const char *chosen)
{
    for (unsigned i = 0; i < domain->resource_count; i++) {
        const uct_tl_resource_desc_t *resource = &domain->resources[i];

        if (resource->dev_type == UCT_DEVICE_TYPE_NET && strcmp(resource->tl_name, "tcp") != 0 &&
            doctor_is_chosen(chosen, resource->tl_name, resource->dev_name)) {
            return true;
        }
    }
    return false;
}

static bool doctor_check_adapter(const tools_domain_t *domain, void *arg)
{
    const char *cure = "load the nvidia_peermem module, or use NVIDIA's open kernel driver on "
                       "Linux 5.12 or later";
    doctor_direct_t *direct = arg;
    uct_md_attr_t attr;
    uct_mem_h memh;

    if (!doctor_uses_rdma(domain, direct->chosen)) {
        return false;
    }
    direct->adapters++;
    info_check(uct_md_query(domain->md, &attr), "query a memory domain");
    if (!(attr.cap.reg_mem_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA))) {
        doctor_find(DOCTOR_WARNING,
                    "%s cannot reach GPU memory, so its data goes through host memory",
                    domain->name);
        doctor_cure("%s", cure);
        return false;
    }

    doctor_take_log();
    if (uct_ext_md_register(domain->md, UCS_MEMORY_TYPE_CUDA, direct->buffer, DOCTOR_GPU_BYTES,
                            UCT_MD_MEM_ACCESS_RMA, &memh) != UCS_OK) {
        doctor_find(DOCTOR_WARNING, "the trial on %s fails: %s", domain->name, doctor_take_log());
        doctor_cure("%s", cure);
        return false;
    }
    doctor_find(DOCTOR_OK, "%s registers GPU memory", domain->name);
    uct_md_mem_dereg(domain->md, memh);
    return false;
}

static void doctor_check_gpu_direct(const char *chosen, void *buffer)
{
    doctor_direct_t direct = {.chosen = chosen, .buffer = buffer};

    doctor_begin("GPUDirect", NULL);
    tools_domains_walk(doctor_check_adapter, &direct);
    if (direct.adapters == 0) {
        doctor_find(DOCTOR_OK, "it is not needed without RDMA");
    }
}

void doctor_check_gpu(const char *chosen, const doctor_peer_t *peer)
{
    const uct_accel_t *accel = uct_ext_accel(UCS_MEMORY_TYPE_CUDA);
    void *buffer;

    doctor_begin("GPU",
                 "see what nvidia-smi says: the GPU may be full, or reserved for another process");
    int count = doctor_check_driver();
    if (count == 0 || chosen == NULL) {
        return;
    }
    if (accel == NULL) {
        doctor_find(DOCTOR_PROBLEM,
                    "Laneway's CUDA module is not loaded, so a GPU buffer would crash a program");
        doctor_cure("install laneway/libuct_cuda.so of this release in the folder of libuct");
        return;
    }
    if (!doctor_is_chosen(chosen, accel->copy_name, accel->name)) {
        doctor_find(DOCTOR_WARNING,
                    "UCX_TLS leaves out cuda_copy, so every operation on a GPU buffer fails");
        doctor_cure("if jobs use GPUs, add cuda to UCX_TLS");
        return;
    }

    accel->open();
    if (accel->allocate(UCS_MEMORY_TYPE_CUDA, DOCTOR_GPU_BYTES, &buffer) == UCS_OK) {
        doctor_begin("GPU IPC", NULL);
        if (doctor_is_chosen(chosen, accel->ipc_name, accel->name)) {
            doctor_check_ipc(peer, buffer);
        } else {
            doctor_find(
                DOCTOR_WARNING,
                "cuda_ipc is not chosen, so data between processes goes through host memory");
            doctor_cure("allow cuda_ipc in UCX_TLS, and its device cuda in UCX_SHM_DEVICES");
        }
        if (count > 1) {
            doctor_check_peer_access(count);
        }
        doctor_check_gpu_direct(chosen, buffer);
        accel->free(buffer);
    }
    accel->close();
}
