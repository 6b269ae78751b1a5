/* The release of UCX whose UCT interface these headers match. */
#ifndef UCT_VERSION_H_
#define UCT_VERSION_H_

#define UCT_VERNO_MAJOR  1
#define UCT_VERNO_MINOR  22
#define UCT_VERNO_PATCH  0
#define UCT_VERNO_EXTRA  ""
#define UCT_VERNO_STRING "1.22.0"

/* No revision of UCX's repository corresponds to this library. */
#define UCT_SCM_VERSION "laneway"
#define UCT_SCM_BRANCH  ""

/* Versions as one number, for tests such as `#if UCT_API >= UCT_VERSION(1, 9)`. */
#define UCT_MAJOR_BIT             24UL
#define UCT_MINOR_BIT             16UL
#define UCT_VERSION(major, minor) (((major) << UCT_MAJOR_BIT) | ((minor) << UCT_MINOR_BIT))
#define UCT_API                   UCT_VERSION(1L, 22L)

#endif
