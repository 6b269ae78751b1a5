/*
 * Workers that a forked child has inherited. Their connections are the parent's, so every use of
 * one in the child fails. The child may still close their endpoints and destroy them.
 */
#include <ucp/core/request.h>

#define UCP_INHERITED_STATUS UCS_ERR_UNSUPPORTED

static pthread_mutex_t ucp_workers_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_link_t ucp_workers = {&ucp_workers, &ucp_workers};

static void ucp_inherit_lock(void)
{
    pthread_mutex_lock(&ucp_workers_lock);
}

static void ucp_inherit_unlock(void)
{
    pthread_mutex_unlock(&ucp_workers_lock);
}

/*
 * Another thread may have been inside a worker at the fork, and most children never touch one. So
 * this only diverts every call to ucp_worker_lock(), by marking the worker as shared.
 */
static void ucp_inherit_in_child(void)
{
    ucp_worker_h worker;

    ucs_list_for_each (worker, &ucp_workers, link) {
        worker->lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
        worker->is_inherited = worker->is_shared = worker->checks_calls = true;
        worker->is_armed = false;
    }
    ucp_inherit_unlock();
}

static void ucp_inherit_watch(void)
{
    pthread_atfork(ucp_inherit_lock, ucp_inherit_unlock, ucp_inherit_in_child);
}

void ucp_inherit_add(ucp_worker_h worker)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, ucp_inherit_watch);
    ucp_inherit_lock();
    ucs_list_add_tail(&ucp_workers, &worker->link);
    ucp_inherit_unlock();
}

void ucp_inherit_remove(ucp_worker_h worker)
{
    ucp_inherit_lock();
    ucs_list_del(&worker->link);
    ucp_inherit_unlock();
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
