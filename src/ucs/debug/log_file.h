/* Where the log goes. Only libucs itself can call this, one thread at a time. */
#ifndef UCS_DEBUG_LOG_FILE_H
#define UCS_DEBUG_LOG_FILE_H

/* Takes a value of UCX_LOG_FILE. If the file cannot be opened, says so and keeps the old one. */
void ucs_log_file_open(const char *name);

#endif
