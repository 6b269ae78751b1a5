/*
 * Puts, gets and atomics as loads and stores, for memory that this process has mapped. A remote
 * key is what must be added to a remote address to get the local one.
 */
#pragma once

#include <uct/base/iface.h>

/* Adds the operations to an initialised interface, and advertises them. */
void uct_direct_enable(uct_base_iface_t *iface);
