/* What harness.cc needs from harness_protocol.cc. Only the main thread calls these. */
#pragma once

#include "harness.h"

/* Adds up the transfers of a node with a forced protocol, whose worker is about to go. */
void note_transfers(const Node &node);
/* Checks those sums, and forgets them. */
void check_forced_protocols();
void forget_forced_protocols();
