"""What library calls are known to do, by name. A wrong entry costs speed, never data."""

TINY, UNKNOWN, HEAVY = 0.01, 3.0, 100.0
LOOP_FACTOR, BRANCH_FACTOR = 8.0, 0.4


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Cheap on small data, and certain to draw no random numbers.
INERT = _names("""
    abs all any append arange array asarray astype basename bool ceil concatenate copy dict dirname
    divmod empty empty_like endswith enumerate expand_dims eye float float16 float32 float64 floor
    format full full_like get hasattr hstack int int32 int64 isinstance items join keys len
    logged_memo lower max min ones ones_like range replace reshape reversed round rstrip slice
    sorted split splitext squeeze stack startswith str strip sum tolist transpose tuple uint8 values
    vstack zeros zeros_like zip
""")
DRAWS = _names("""
    choice choices integers normal permutation rand randint randn random randrange sample shuffle
    standard_normal uniform
""")
# Calls that put a random stream at a given place, and those that say where it is.
REWINDS = _names("__setstate__ manual_seed seed set_rng_state set_state setstate")
SAVES_STREAM = _names("__getstate__ get_rng_state get_state getstate state")
_OTHER_CHEAP = _names("""
    acquire add appendleft array_split chain clear count cycle debug default_rng deque exception
    extend index info insert islice iter list monotonic next perf_counter pop popleft print put
    RandomState readline release remove repeat reverse rotate seek set sort spawn time update
    warning
    Exception IndexError KeyError RuntimeError StopIteration ValueError
""")
CHEAP = INERT | DRAWS | REWINDS | SAVES_STREAM | _OTHER_CHEAP
COSTLY_WORDS = _names("augment decode imread load resize sleep transform open rotate zoom")

# Calls that return a value and also move their receiver on.
ADVANCING = _names("""
    __next__ fetchmany fetchone get_chunk get_nowait next pop popitem popleft read readline
    readlines send setdefault spawn
""")
# Calls that put their receiver at a given place, wherever it was.
POSITIONING = _names("execute seek set")
CHANGES_FIRST_ARGUMENT = _names("copyto heappop heappush next setattr shuffle")
# Statements that change nothing that a batch can depend on.
HARMLESS = _names("""
    critical debug error exception info manual_seed seed set_description shuffle warn warning
""")
# Calls that use up a generator expression at once.
EAGER = _names("all any array dict extend fromiter join list max min set sorted stack sum tuple")
# Code that mentions one of these may reach any attribute, or any entry of a namespace.
ANY_ATTRIBUTE = _names("attrgetter getattr getmembers methodcaller")
ANY_ENTRY = _names("__dict__ vars")
REFLECTION = ANY_ATTRIBUTE | ANY_ENTRY | _names("asdict deepcopy")  # These read all attributes too.
# Iterating over what these return loads nothing.
PLAIN_ITERABLES = _names(
    "arange array_split indices items keys listdir permutation range sorted split"
)


def cost_of(name: str) -> float:
    if name in CHEAP:
        return TINY
    return HEAVY if any(word in name.lower() for word in COSTLY_WORDS) else UNKNOWN
