/*
 * Workers that a forked child has inherited. Their connections are the parent's, so every use of
 * one in the child fails. The child may still close their endpoints and destroy them.
 */
#include <ucp/core/request.h>

#define UCP_INHERITED_STATUS UCS_ERR_UNSUPPORTED

/*
 * Another thread may have been inside the worker at the fork, and most children never touch it. So
 * this hook only marks the worker as shared, which sends every call through ucp_worker_lock().
 */
void ucp_inherit_on_fork(ucs_fork_hook_t *hook)
{
    ucp_worker_h worker = ucs_container_of(hook, ucp_worker_t, fork_hook);

    worker->lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    worker->is_inherited = worker->is_shared = worker->checks_calls = true;
    worker->is_armed = false;
    ucp_worker_next_epoch(worker); /* closes the fast path of puts, which asks nothing else */
}

void ucp_inherit_enter(ucp_worker_h worker)
{
    ucp_ep_h ep;

    worker->in_progress = true; /* so that no call polls a transport */
    if (!worker->inherited.has_failed_eps) {
        worker->inherited.has_failed_eps = true;
        ucs_list_for_each (ep, &worker->eps, link) {
            ucp_ep_fail(ep, UCP_INHERITED_STATUS, "it belongs to the parent process");
        }
    }
}

ucs_status_t ucp_inherit_refuse(ucp_worker_h worker)
{
    if (!worker->inherited.is_explained) {
        worker->inherited.is_explained = true;
        ucs_error("worker %s was created before this process was forked, and works only in the "
                  "parent; create a new context and worker here",
                  worker->name);
    }
    return UCP_INHERITED_STATUS;
}
