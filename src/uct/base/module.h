/* The RDMA transports are a module beside libuct, so that it loads where rdma-core is missing. */
#ifndef UCT_MODULE_H
#define UCT_MODULE_H

#include <uct/base/component.h>

/*
 * The module's component. If the module cannot be loaded, one that has no devices, and gives that
 * as the cause for every port. The module stays loaded, since components have no reference count.
 */
uct_component_h uct_module_component(void);

#endif
