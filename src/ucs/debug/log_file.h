/* Where the log goes. Only libucs itself can call this, one thread at a time. */
#pragma once

/* Takes a value of UCX_LOG_FILE. If the file cannot be opened, says so and keeps the old one. */
void ucs_log_file_open(const char *name);
