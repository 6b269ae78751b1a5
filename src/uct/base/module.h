/*
 * A component that needs a library which a host may lack is a module: a shared object that libuct
 * loads at run time, so that libuct itself loads everywhere. The module called NAME is the file
 * laneway/libuct_NAME.so in libuct's folder, and exports one symbol, uct_NAME_component.
 */
#pragma once

#include <uct/base/component.h>

/* The length of the list of modules in module.c. */
unsigned uct_module_count(void);

/*
 * Loads a module of that list and returns its component. If the module cannot be loaded, returns a
 * placeholder without devices. A module is never unloaded: components have no reference count.
 */
uct_component_h uct_module_component(unsigned index);

/*
 * An accelerator's module exports uct_NAME_accel instead, a uct_accel_load_t. This sets *accel_p to
 * NULL if the host lacks the module or its driver, and fails only if a resource has run out.
 */
ucs_status_t uct_module_accel(const char *name, const uct_accel_t **accel_p);
