/* The RDMA ports that the kernel has, whether or not rdma-core can use them. Any thread may ask. */
#pragma once

#include <stdbool.h>

typedef struct {
    char name[80];  /* DEVICE:PORT */
    char state[32]; /* such as ACTIVE, INIT or DOWN; "unknown" if it cannot be read */
    bool may_be_active;
} ucs_rdma_port_t;

/* Returns the number of ports. As in rdma-core, the variable SYSFS_PATH overrides /sys. */
unsigned ucs_rdma_for_each_port(void (*visit)(const ucs_rdma_port_t *port, void *arg), void *arg);
