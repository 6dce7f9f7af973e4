"""What a grammar may cost. Seconds are of CPU time."""

MIB = 2**20

MAX_TEXT = 2 * MIB

COMPILE_SECONDS = 20.0
MEMORY = 400 * MIB  # to compile it, and to follow all its requests
COMPILES_AT_ONCE = 2  # so that one slow grammar holds up no other

# The whole engine waits for a step's masks.
FREE_SECONDS = 0.02  # for one request's masks in a step. Beyond it, its grammar counts as slow
# A request ends if its masks take this much longer still. The rows of a static batch share it.
STEP_SECONDS = 0.6
WAIT_SECONDS = 0.3  # by the clock, for all of a step's masks. Requests without theirs then sit out
SLOW_SECONDS = 0.1  # the same, if only slow grammars are left
SLOW_MEMORY = 96 * MIB  # that slow grammars may grow by together. Beyond it, one goes on at a time

# Grammars that no request uses are kept up to these limits.
KEPT_GRAMMARS = 32
KEPT_MEMORY = 256 * MIB
# New grammars wait to be compiled while those in use hold this much.
BUSY_MEMORY = 1024 * MIB

# The API server's loop waits while a sandbox checks some grammars.
PRECHECK_SECONDS = 0.1
PRECHECK_CLOCK_SECONDS = 0.5
PRECHECK_SHARE = 0.1  # of the loop's time
KEPT_VERDICTS = 4096

TOO_COSTLY_TO_COMPILE = (
    f"The grammar crashed its compiler, or needs over {COMPILE_SECONDS:g} s or {MEMORY // MIB} MiB "
    "to compile. Simplify it: deep nesting and long chains of references cost the most."
)
TOO_COSTLY_TO_FOLLOW = (
    "The grammar takes too much time or memory for each token. Simplify it: rules that can match "
    "the same text in many ways cost the most."
)
PROCESS_LOST = (
    "The server lost the process that held this request's grammar. The request is not at fault: "
    "send it again."
)
