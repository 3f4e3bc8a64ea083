"""What the linear models read of a row: its text's features, or a comparison of its two texts.

A linear layer cannot tell by itself whether two texts are alike, so its features must say so. An
exported model makes them here too, so this module needs only numpy.
"""

from dataclasses import dataclass, replace

import numpy as np

from quora_han.core.ragged import offsets_of, ragged_take, segment_ids
from quora_han.data.corpus import Corpus
from quora_han.data.text_rules import TextRules
from quora_han.models.features import HashedWords, Texts, encodings, hashed_words, shared
from quora_han.models.sentence_encoder import EncoderChoice

# A word's hashes are changed by one of these: if only the first text has it, only the second, or
# both. Any three different numbers would do.
ROLE_SALTS = np.array([0, 0x5BD1E995, 0x1B873593], np.uint32)
SHARED_ROLE = 2
COMPARED_PAIRS = 5000  # So many are compared at a time, to bound the memory.
# The few figures of likeness or of size are scaled up, so that the penalty spares them.
FIGURE_SCALE = 3
LONGEST_WORD = 20  # A longer token counts as this, lest one link pass for a text of hard words.
COSINE_BENDS = np.array([0.2, 0.4, 0.6, 0.8], np.float32)  # A target may bend at these.
# Beside the difference of two encodings, their product and the two themselves count this much.
LESSER_SCALE = 0.5


@dataclass
class ComparedEncodings:
    """Pairs of encodings as a matrix of (rows, width), whose rows are made when they are taken.

    For encodings u and v, a row has their cosine, u * v, |u - v|, u and v. Sentence-BERT compares
    two texts in much the same way (Reimers and Gurevych 2019).
    """

    encodings: np.ndarray  # (rows, 2, the encoder's width)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        first, second = self.encodings[rows].swapaxes(0, 1)
        products = first * second
        cosines = products.sum(axis=1, keepdims=True)
        likeness = FIGURE_SCALE * np.hstack([cosines, np.maximum(cosines - COSINE_BENDS, 0)])
        lesser = LESSER_SCALE * np.hstack([products * first.shape[1] ** 0.5, first, second])
        return np.hstack([likeness, np.abs(first - second), lesser])


# Either gives a matrix of (rows, width) for an array of row numbers.
RowEncodings = np.ndarray | ComparedEncodings


@shared
def row_encodings(texts: Texts, rules: TextRules, choice: EncoderChoice) -> RowEncodings:
    """Each row's encoding, or the comparison of its two."""
    vectors = encodings(texts, rules, choice)
    if texts.rows.texts_per_row == 1:
        return vectors
    return ComparedEncodings(vectors.reshape(len(texts.rows), 2, -1))


@shared
def row_words(texts: Texts, rules: TextRules, with_sizes: bool) -> HashedWords:
    """The rows' hashed words, with one document for each row. A lone text may have its sizes."""
    hashed = hashed_words(texts, rules)
    if texts.rows.texts_per_row > 1:
        return compared_words(hashed)
    return replace(hashed, figures=text_sizes(hashed.corpus)) if with_sizes else hashed


def text_sizes(corpus: Corpus) -> np.ndarray:
    """What TF-IDF scales away, as (documents, 4). Formulas of readability rest on the same.

    They are the logarithms of the tokens: in all, in a sentence and for each distinct one; and of
    the characters in a token.
    """
    offsets = corpus.token_offsets()
    tokens = np.diff(offsets)
    word_lengths = np.clip([len(word) for word in corpus.vocabulary], 1, LONGEST_WORD)
    characters = np.add.reduceat(word_lengths[corpus.tokens], offsets[:-1])
    distinct = np.bincount(np.unique(segment_ids(tokens) << 32 | corpus.tokens) >> 32)
    sentences = np.diff(corpus.document_offsets)
    sizes = np.column_stack([tokens, tokens / sentences, tokens / distinct, characters / tokens])
    return (FIGURE_SCALE * np.log(sizes)).astype(np.float32)


def compared_words(hashed: HashedWords) -> HashedWords:
    """Each pair as one document, in which a word is another feature for each of its three roles."""
    corpus = hashed.corpus
    pairs = np.arange(len(corpus) // 2)
    blocks = np.split(pairs, range(COMPARED_PAIRS, len(pairs), COMPARED_PAIRS))
    roles, likeness = zip(*(compare_block(hashed, block) for block in blocks), strict=True)

    gram_counts = np.diff(hashed.gram_offsets)
    joined = Corpus(
        vocabulary=corpus.vocabulary * len(ROLE_SALTS),
        tokens=(corpus.tokens + np.concatenate(roles) * len(hashed.words)).astype(np.int32),
        sentence_offsets=corpus.sentence_offsets,
        document_offsets=corpus.document_offsets[::2].copy(),
    )
    return HashedWords(
        joined,
        words=(ROLE_SALTS[:, None] ^ hashed.words).ravel(),
        grams=(ROLE_SALTS[:, None] ^ hashed.grams).ravel(),
        gram_offsets=offsets_of(np.tile(gram_counts, len(ROLE_SALTS))),
        figures=np.concatenate(likeness),
    )


def compare_block(hashed: HashedWords, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The role of each token of these pairs, (tokens,), and their likeness, (pairs, figures).

    The figures are the `overlap` of the words and of the n-grams, and each text's relative length.
    """
    documents = np.arange(2 * pairs[0], 2 * pairs[-1] + 2)
    places, lengths = ragged_take(hashed.corpus.token_offsets(), documents)
    tokens = hashed.corpus.tokens[places]
    text_of_token = segment_ids(lengths)
    is_shared, of_words = overlap(text_of_token, hashed.words[tokens])

    gram_places, gram_counts = ragged_take(hashed.gram_offsets, tokens)
    _, of_grams = overlap(np.repeat(text_of_token, gram_counts), hashed.grams[gram_places])
    by_pair = lengths.reshape(-1, 2)
    figures = np.column_stack([*of_words, *of_grams, by_pair / by_pair.max(axis=1, keepdims=True)])
    roles = np.where(is_shared, SHARED_ROLE, text_of_token % 2)
    return roles, (FIGURE_SCALE * figures).astype(np.float32)


def overlap(texts: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Whether the other text of its pair has each hash too, and four figures for each pair.

    `texts` numbers the text of each hash, and every text has one. The figures are the shares of
    the first text's and the second's hashes that are shared, their cosine, and whether it is 1.
    """
    keys = texts << 32 | hashes
    distinct = np.unique(keys)
    has_twin = np.isin(distinct ^ (1 << 32), distinct, assume_unique=True)
    owners = distinct >> 32
    shares = np.bincount(owners, has_twin) / np.bincount(owners)
    of_first, of_second = shares.reshape(-1, 2).T
    cosine = np.sqrt(of_first * of_second)
    return has_twin[np.searchsorted(distinct, keys)], [of_first, of_second, cosine, cosine == 1]
