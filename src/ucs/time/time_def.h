/* The unit of time in the API. */
#ifndef UCS_TIME_TIME_DEF_H
#define UCS_TIME_TIME_DEF_H

/* Nanoseconds. */
typedef unsigned long ucs_time_t;

#endif
