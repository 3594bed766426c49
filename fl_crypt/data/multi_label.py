"""Detection of labels that give one image several classes. Training supports only one."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

from fl_crypt.system.errors import InputError

MULTI_LABEL_UNSUPPORTED = "multi-label training is not supported"

_Tokens = tuple[str, ...]

_ELEMENTS = r"[^()]*[^\s,][,\s]+[^\s,][^()]*"
_LIST_LITERAL_PATTERN = re.compile(rf"\[{_ELEMENTS}\]|c?\({_ELEMENTS}\)|\{{{_ELEMENTS}\}}")
_UNAMBIGUOUS_SEPARATOR_PATTERN = re.compile(r"\S\s*[|;\t\n]\s*\S|[^\s\d],\S|\S,[^\s\d]")
_NUMBER_LIST_PATTERN = re.compile(r"\d+(?:[\s,+/&]+\d+)+")
_PUNCTUATION_PATTERN = re.compile(r"\s*[,&、，]\s*|\s+(?:[+/]|and)\s+|(?<=\w)[+/\\](?=\w)")  # noqa: RUF001
_TOKEN_PATTERN = re.compile(r"[^\W_]+(?:\.\d+)?")
_CONJUNCTIONS = ("and",)
_NEGATIONS = ("no", "non", "not", "without")


def reject_multi_labels(labels: Collection[str], origin: object, *, are_declared: bool) -> None:
    """Raise InputError if one of the distinct `labels` combines several classes.

    Args:
        labels: Every label of the dataset.
        origin: The dataset's name in the error message.
        are_declared: Whether the labels are declared as classes, as directories and the names of a
            ClassLabel are. Free text in a column is rejected on weaker evidence.
    """
    label = _find_concatenation(labels) or _find_list(labels, are_declared=are_declared)
    if not label and not are_declared:
        label = _find_shared_part(labels) or _find_tag_combination(labels)
    if label:
        raise InputError(
            f"the label {label!r} in {origin} is several classes, and {MULTI_LABEL_UNSUPPORTED};"
            " give each image one class. If every label is the name of a single class, set"
            " data.source.trust_names=true"
        )


def _find_list(labels: Collection[str], *, are_declared: bool) -> str | None:
    """Return a label that is a list by its syntax alone: `['a', 'b']`, `a|b`, `a,b` or `0 1`."""
    for label in sorted(labels):
        if _LIST_LITERAL_PATTERN.fullmatch(label) or "|" in label.strip("|"):
            return label
        if are_declared:
            continue
        if _UNAMBIGUOUS_SEPARATOR_PATTERN.search(label) or _NUMBER_LIST_PATTERN.fullmatch(label):
            return label
    return None


def _find_concatenation(labels: Collection[str]) -> str | None:
    """Return a label that consists of two or more other labels, whatever separates them."""
    tokenized_labels = set(map(_tokenize_label, labels))
    for label in sorted(labels):
        tokens = _tokenize_label(label)
        # For each prefix of `tokens` that is a concatenation, the labels that it consists of.
        parts_by_end: dict[int, set[_Tokens]] = {0: set()}
        for end in range(1, len(tokens) + 1):
            for start in list(parts_by_end):
                part = tokens[start:end]
                if part in tokenized_labels and part != tokens:
                    parts_by_end[end] = parts_by_end[start] | {part}
        if len(parts_by_end.get(len(tokens), ())) > 1:
            return label
    return None


def _find_shared_part(labels: Collection[str]) -> str | None:
    """Return a label with a part, between punctuation, that another label has too."""
    parts_by_label = {
        label: set(_PUNCTUATION_PATTERN.split(label.casefold())) - {""} for label in labels
    }
    part_counts = Counter(part for parts in parts_by_label.values() for part in parts)
    for label, parts in sorted(parts_by_label.items()):
        if len(parts) > 1 and any(part_counts[part] > 1 for part in parts):
            return label
    return None


def _find_tag_combination(labels: Collection[str]) -> str | None:
    """Return a label of space-separated tags, some of which never occur alone.

    The pair `nevus` and `blue nevus` is no evidence. A word that extends two different labels is,
    and so is a label that contains two one-word labels.
    """
    label_by_words = {frozenset(label.casefold().split()): label for label in sorted(labels)}
    labels_by_added_word = defaultdict(list)
    for words, label in label_by_words.items():
        if sum(frozenset([word]) in label_by_words for word in words) > 1:
            return label
        for word in sorted(words.difference(_NEGATIONS)):
            if words - {word} in label_by_words:
                labels_by_added_word[word].append(label)
    for extended_labels in labels_by_added_word.values():
        if len(extended_labels) > 1:
            return extended_labels[0]
    return None


def _tokenize_label(label: str) -> _Tokens:
    tokens = _TOKEN_PATTERN.findall(label.casefold())
    return tuple(token for token in tokens if token not in _CONJUNCTIONS)
