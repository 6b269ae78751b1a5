/* The statistics handle that UCT parameters mention. Nothing is ever stored behind it. */
#ifndef UCS_STATS_STATS_FWD_H
#define UCS_STATS_STATS_FWD_H

typedef struct ucs_stats_node ucs_stats_node_t;

#endif
