"""What a column's name says about what it holds."""

import re
from collections.abc import Sequence

SOURCES = {"source", "src", "from", "origin", "head", "start", "sender", "fromnode", "node1", "id1", "u"}
TARGETS = {"target", "dst", "dest", "destination", "to", "tail", "end", "receiver", "tonode", "node2", "id2", "v"}
_INDEX = re.compile(r"|unnamed: \d+|__index_level_\d+__")
_ROW_NUMBER = re.compile(
    r"index|idx|level_0|row[ _.]?(id|n[or]|num(ber)?|names?|index)?|rn|n[or]\.?|x|\.\.\.1|_c0|column0|#"
)
_QUANTITY = re.compile(
    r"w|weights?|rating|score|count|cnt|n|num|value|val|amount|cost|price|distance|dist|length|capacity|strength|sign"
    r"|freq(uency)?|prob(ability)?|similarity|duration|quantity|qty|total|size|rank|age|degree|year|stars|plays|fee"
)
_TIME = re.compile(r"ts|time|timestamp|date|datetime|created|updated|since|when")
_RELATION = re.compile(r"rel|relation|relationship|predicate|type|etype|kind|label|interaction")
# One column names a node, and the other says how a second node of the same set stands to it.
_PEER = re.compile(
    r"friend|follow.*|neighbou?r|parent|child|manager|boss|cit(ed|ing|es|ation)|ref(erence)?|repl(y|ied)|other|peer"
    r"|contact|partner|co[a-z]+or|linked|related|similar|next|prev(ious)?|left|right|first|second|who|whom|alter"
    r"|node|vertex|.*ee"
)
_USERS, _ITEMS = {"user", "customer"}, {"item", "product", "movie", "book", "song", "artist"}
_USUAL_PAIRS = {("a", "b"), ("i", "j"), ("x", "y"), ("row", "col"), ("row", "column")}
_STARTS, _ENDS = SOURCES | {"subject"}, TARGETS | {"object", "recipient"}


def folded(name: str) -> str:
    """A column's name as it is compared."""
    return " ".join(name.casefold().split())


def role(name: str) -> str:
    """ "Source ID" -> "source" """
    word = re.sub(r"[\W_]", "", name.casefold())
    return word if word in SOURCES | TARGETS else re.sub(r"(?<=.)(node)?(id)?$", "", word, count=1)


def words_of(name: str) -> list[str]:
    """The words and numbers of a name, in lower case: fromUser_1 has from, user and 1."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _has_word(pattern: re.Pattern[str], name: str) -> bool:
    return any(map(pattern.fullmatch, words_of(name)))


def is_index(name: str) -> bool:
    """Whether pandas or R wrote this column unasked."""
    return _INDEX.fullmatch(folded(name)) is not None


def names_row_numbers(name: str) -> bool:
    return is_index(name) or _ROW_NUMBER.fullmatch(folded(name)) is not None


def names_ids(name: str) -> bool:
    return words_of(name)[-1:] in (["id"], ["key"], ["uuid"], ["eid"])


def names_quantity(name: str) -> bool:
    return _has_word(_QUANTITY, name) and not names_ids(name)


def names_time(name: str) -> bool:
    return _has_word(_TIME, name) and not names_ids(name)


def names_relation(name: str) -> bool:
    return _has_word(_RELATION, name)


def is_placeholder(name: str) -> bool:
    """Whether a program made the name up: 0, V1, _c0 or column_1."""
    return is_index(name) or re.fullmatch(r"(|v|x|_?c|col|column|field)_?\d+", folded(name)) is not None


def _beside(name: str, ends: set[str]) -> list[str] | None:
    """The rest of a name that has one of the words `ends`: from_user has user beside from. None if it has none."""
    if role(name) in ends:
        return []
    words = words_of(name)
    if not ends & set(words) or names_time(name) or names_quantity(name):
        return None
    return [word for word in words if word not in ends and word != "id"]


def named_pairs(names: Sequence[str]) -> list[tuple[int, int]]:
    """The pairs of columns whose names say source and target, such as from_user and to_user."""
    sources, targets = (
        {k: rest for k, name in enumerate(names) if (rest := _beside(name, ends)) is not None}
        for ends in (_STARTS, _ENDS)
    )
    return [(a, b) for a in sources for b in targets if a != b and sources[a] == targets[b]]


def name_user_and_item(names: Sequence[str]) -> bool:
    roles = set(map(role, names))
    return bool(roles & _USERS and roles & _ITEMS)


def subject_of(name: str) -> set[str]:
    """The words that say what kind of thing a column holds: user, for user_id and for user2."""
    words = (re.sub(r"(?<=...)(id|s)$", "", word) for word in words_of(name))
    return {word for word in words if len(word) > 2 and not word.isdecimal()} - {"idx", "index", "key"}


def names_peer(name: str) -> bool:
    return any(map(_PEER.fullmatch, subject_of(name)))


def _is_usual_pair(first: str, second: str) -> bool:
    return (folded(first), folded(second)) in _USUAL_PAIRS


def name_one_kind(first: str, second: str, others: Sequence[str]) -> bool:
    """Whether two columns are named as ends, such as gene1 and gene2 or user and friend, and no other column is."""
    if _is_usual_pair(first, second):
        return not any(map(names_peer, others))
    if is_placeholder(first) or names_row_numbers(first) or any(map(names_quantity, (first, second))):
        return False
    subjects = subject_of(first) | subject_of(second)
    if any(names_peer(name) or subject_of(name) & subjects for name in others):
        return False
    if not subject_of(first) and any(map(names_ids, others)):  # the first may then be the edge's own id
        return False
    is_related = names_peer(second) and not names_relation(first)
    return is_related or (bool(subjects) and subject_of(first) == subject_of(second))


def name_two_kinds(first: str, second: str) -> bool:
    """Whether two columns are named after different kinds of thing, such as user_id and item_id."""
    subjects = subject_of(first), subject_of(second)
    if not all(subjects) or subjects[0] & subjects[1] or named_pairs([first, second]) or _is_usual_pair(first, second):
        return False
    return not (names_peer(first) or names_peer(second) or (subjects[0] | subjects[1]) & (SOURCES | TARGETS))
