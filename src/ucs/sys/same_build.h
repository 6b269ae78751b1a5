/*
 * Our libucp and libuct call internal functions that UCX's libucs lacks. If the dynamic loader
 * gives them that libucs, it stops at the first symbol that it cannot find, and prints only its
 * name. So each library refers first to this symbol, whose name tells the user what is wrong.
 */
#pragma once

extern const char laneway_needs_its_own_libucs_check_LD_LIBRARY_PATH;
