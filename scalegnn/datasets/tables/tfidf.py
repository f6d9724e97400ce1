"""Text as sparse TF-IDF features. scikit-learn finds the words and weighs them, a chunk of rows at a time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix
    from sklearn.feature_extraction.text import TfidfVectorizer

# Chinese and Japanese put no space between words, so each of their characters counts as one.
_IDEOGRAPH = r"[\u3040-\u30ff\u3400-\u9fff]"
# Python's \w lacks the combining marks: accents, and the vowels of Hebrew, Arabic and the scripts of South Asia.
_LETTER = r"(?:[^\W\u3040-\u30ff\u3400-\u9fff]|[\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0e4e])"
# A longer run of letters, such as an encoded image, is cut into words of this length.
_WORD = f"{_LETTER}{{1,40}}|{_IDEOGRAPH}"
# When more different words than this have been seen, the rarer half is forgotten. A million take about 120 MB.
_MOST_COUNTED = 1_000_000


def _vectorizer(words: Sequence[str] | None = None) -> "TfidfVectorizer":
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(token_pattern=_WORD, vocabulary=words, dtype=np.float32)


@dataclass(frozen=True, kw_only=True)
class Tfidf:
    """A feature for each of `words`: its count in the cell times its `idf`. Each row is then scaled to length 1."""

    name: str
    kind: str = "text"
    words: list[str]
    idf: list[float]
    has_every_word: bool  # no word of the column had to be left out

    @property
    def width(self) -> int:
        return len(self.words)

    def is_valid(self) -> bool:
        idf = np.array(self.idf, float)
        are_distinct = all(isinstance(word, str) for word in self.words) and len(set(self.words)) == self.width > 0
        return are_distinct and idf.shape == (self.width,) and bool(np.isfinite(idf).all() and (idf > 0).all())

    def encode(self, texts: list[str]) -> "csr_matrix":
        vectorizer = _vectorizer(self.words)
        vectorizer.idf_ = np.array(self.idf, np.float32)
        return vectorizer.transform(texts)

    def can_translate(self, other: "Tfidf") -> bool:
        """Whether `other` has kept the counts of all of this one's words."""
        return other.has_every_word or set(self.words) <= set(other.words)

    def translate(self, rows: "csr_matrix", other: "Tfidf") -> "csr_matrix":
        """Rows that `other` encoded, as this one would have."""
        from scipy.sparse import csr_matrix
        from sklearn.preprocessing import normalize

        _, ours, theirs = np.intersect1d(self.words, other.words, return_indices=True)
        factors = np.array(self.idf)[ours] / np.array(other.idf)[theirs]
        return normalize(rows @ csr_matrix((factors, (theirs, ours)), shape=(other.width, self.width)))


def fit_tfidf(name: str, chunks: Iterable[list[str]], size: int) -> Tfidf:
    """Keeps the `size` words that are in most rows.

    The counts are exact unless a word was forgotten and then seen again, which happens only to rare ones.
    """
    words_of, rows, has_forgotten = _vectorizer().build_analyzer(), 0, False
    counts: Counter[str] = Counter()  # of the rows that hold each word
    for texts in chunks:
        counts.update(chain.from_iterable(dict.fromkeys(words_of(text)) for text in texts))
        rows += len(texts)
        if len(counts) > _MOST_COUNTED:
            counts, has_forgotten = Counter(dict(counts.most_common(_MOST_COUNTED // 2))), True
    words = sorted(sorted(counts, key=lambda word: (-counts[word], word))[:size])
    # scikit-learn's smoothed formula. Its own `fit` would hold the whole column's counts in memory.
    idf = np.log((1 + rows) / (1 + np.array([counts[word] for word in words]))) + 1
    has_every_word = not has_forgotten and len(counts) <= size
    return Tfidf(name=name, words=words, idf=idf.round(6).tolist(), has_every_word=has_every_word)
