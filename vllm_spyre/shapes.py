"""The card's geometry: its limits, and where each token of a call goes.

Everything here is integers in and integers out. The scheduler asks what fits, and the runner asks
where things go. *tkv* is a row's KV length, left padding included.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

BLOCK_SIZE = 64
PAD_BLOCK = 0  # vLLM's null block, which no request is ever given
# A light or urgent request may start though every row is taken, up to this many for each row.
RUNNING_PER_ROW = 2


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


@dataclass(frozen=True)
class StaticShape:
    prompt_len: int
    new_tokens: int  # 0 for pooling
    batch_size: int

    @property
    def volume(self) -> int:
        return self.batch_size * (self.prompt_len + self.new_tokens)

    def __str__(self) -> str:
        new_tokens = f", {self.new_tokens} new tokens" if self.new_tokens else ""
        return f"(prompt {self.prompt_len}{new_tokens}, batch {self.batch_size})"


@dataclass(frozen=True)
class CacheGroups:
    """Layers that share a block table. All groups take blocks of one size from one pool."""

    windows: tuple[int | None, ...] = (None,)  # what each group keeps. None is the whole context
    of_layers: tuple[int, ...] = ()  # each cache's group, if there are several
    padding: int = 0  # the unused bytes in one block of every group

    def __len__(self) -> int:
        return len(self.windows)


@dataclass(frozen=True)
class PagedLimits:
    """Those of continuous batching."""

    max_model_len: int
    max_num_seqs: int  # requests in a decode step; may exceed max_batch
    max_batch: int  # rows in one call
    max_volume: int  # rows x padded context in one decode call
    num_blocks: int  # each as large as one of every group, and the pad block included
    chunk_size: int
    listed_volume: int = 0  # what IBM compiles for, which may be more than any call needs
    min_batch: int = 1  # a smaller decode repeats its last row
    max_drafts: int = 0  # extra decode rows for each request
    call_cost: int = 0  # the padded KV tokens that cost the card as much to read as the weights
    interleave: bool = True  # whether decode steps run while prompts are being prefilled
    groups: CacheGroups = CacheGroups()

    @property
    def pool_blocks(self) -> int:
        """The blocks that vLLM hands out."""
        return self.num_blocks * len(self.groups)

    @property
    def blocks_of_a_request(self) -> int:
        """The most of the pool that one holds, as vLLM counts it."""
        step = max(self.chunk_size, self.max_sampled_rows)
        if self.max_drafts:  # vLLM's budget is this much larger beside a draft model
            step += self.max_num_seqs + 1
        return sum(
            # A window may begin anywhere in a block.
            blocks_for(min(window - 1 + step, self.max_model_len)) + 1
            if window
            else blocks_for(self.max_model_len)
            for window in self.groups.windows
        )

    @property
    def max_tkv(self) -> int:
        """The longest context of any call. Padding can take it past max_model_len."""
        return round_up(self.max_model_len, self.chunk_size)

    @property
    def compiled_volume(self) -> int:
        """A last chunk is one row of the whole context."""
        return max(self.max_volume, self.listed_volume, self.max_tkv)

    @property
    def max_prefill_tokens(self) -> int:
        return self.chunk_size

    @property
    def max_sampled_rows(self) -> int:
        return self.max_num_seqs * (1 + self.max_drafts)

    @property
    def longest_whole_span(self) -> int:
        """The most tokens that one chunk holds, wherever in a block they begin."""
        is_one_chunk = self.chunk_size >= self.max_model_len
        return self.chunk_size if is_one_chunk else self.chunk_size - BLOCK_SIZE + 1

    def rows_at(self, width: int) -> int:
        """How many rows one decode call holds when its table is `width` blocks wide."""
        return min(self.max_batch, self.max_volume // (width * BLOCK_SIZE))


@dataclass(frozen=True)
class ShapeLimits:
    """Those of static batching and of pooling, where each call has one of a few shapes."""

    max_model_len: int  # an encoder's may be less than its longest shape
    max_num_seqs: int
    static_shapes: tuple[StaticShape, ...]

    @classmethod
    def of(cls, *shapes: StaticShape) -> "ShapeLimits":
        longest = max(shape.prompt_len + shape.new_tokens for shape in shapes)
        return cls(longest, max(shape.batch_size for shape in shapes), shapes)

    @property
    def max_batch(self) -> int:
        return max(shape.batch_size for shape in self.static_shapes)

    @property
    def max_tkv(self) -> int:
        return max(shape.prompt_len + shape.new_tokens for shape in self.static_shapes)

    @property
    def max_volume(self) -> int:
        return self.max_batch * self.max_tkv

    compiled_volume = max_volume

    @property
    def max_prefill_tokens(self) -> int:
        return max(shape.batch_size * shape.prompt_len for shape in self.static_shapes)

    @property
    def max_sampled_rows(self) -> int:
        return self.max_num_seqs


Limits = PagedLimits | ShapeLimits


def pick_shape(
    shapes: Iterable[StaticShape], prompt_len: int, new_tokens: int, rows: int = 1
) -> StaticShape | None:
    """The cheapest shape that holds `rows` requests of up to these lengths."""
    fitting = (
        shape
        for shape in shapes
        if prompt_len <= shape.prompt_len
        and new_tokens <= shape.new_tokens
        and rows <= shape.batch_size
    )
    return min(fitting, key=lambda shape: shape.volume, default=None)


def static_new_tokens(
    shapes: Iterable[StaticShape], prompt_len: int, max_tokens: int | None, context: int
) -> int:
    """The new tokens that a request needs room for.

    vLLM turns an open max_tokens into the rest of the context. That gets the most a shape offers.
    """
    if max_tokens is not None and max_tokens != context - prompt_len:
        return max_tokens
    return max((s.new_tokens for s in shapes if prompt_len <= s.prompt_len), default=1)


def chunk_end(prefill_len: int, computed: int, chunk_size: int) -> int:
    """Where the chunk that holds token `computed` ends.

    A prompt must end in the last block of its last chunk, so edges are counted back from there.
    """
    later_chunks = (round_up(prefill_len, BLOCK_SIZE) - computed - 1) // chunk_size
    return min(prefill_len, round_up(prefill_len, BLOCK_SIZE) - later_chunks * chunk_size)


def end_outside(spans: Iterable[range], start: int, end: int, chunk_size: int) -> int:
    """Moves a chunk's end out of a span that it would split: past it, if the call has the room.

    The chunk may begin inside a span, after a prefix hit. Those cached tokens saw all of it.
    """
    for span in spans:
        if span.start < end < span.stop:
            has_room = span.stop <= start - start % BLOCK_SIZE + chunk_size
            return span.stop if has_room else span.start
    return end


@dataclass(frozen=True)
class ChunkLayout:
    """One prefill call. Its columns are left fillers, `positions`, then right fillers."""

    size: int
    positions: range  # the sequence's tokens that the call carries
    columns: range  # where they lie
    fresh: range  # the columns whose KV is not in the cache yet
    table: list[int]
    written: list[int]  # the block that each 64 columns are stored in
    left_pad: int

    @property
    def tkv(self) -> int:
        return len(self.table) * BLOCK_SIZE


def chunk_layout(start: int, end: int, blocks: Sequence[int], chunk_size: int) -> ChunkLayout:
    """Lay out the chunk that computes tokens [start, end).

    The card reruns any earlier tokens that share the chunk. Their blocks may be shared with other
    requests, so those writes go to the pad block. Only a host takes a `start` inside a block.
    """
    padded_end = round_up(end, BLOCK_SIZE)
    origin = padded_end - chunk_size  # the position of column 0, negative among left fillers
    if not max(origin, 0) <= start < end:
        raise ValueError(f"tokens [{start}, {end}) are not part of one chunk of {chunk_size}")
    left_pad = -padded_end % chunk_size
    own = list(blocks[: padded_end // BLOCK_SIZE])
    if len(own) * BLOCK_SIZE < end:
        raise ValueError(f"{len(own)} blocks do not hold {end} tokens")
    return ChunkLayout(
        size=chunk_size,
        positions=range(max(origin, 0), end),
        columns=range(max(-origin, 0), end - origin),
        fresh=range(start - origin, end - origin),
        table=[PAD_BLOCK] * (left_pad // BLOCK_SIZE) + own,
        written=[PAD_BLOCK] * ((start - origin) // BLOCK_SIZE) + own[start // BLOCK_SIZE :],
        left_pad=left_pad,
    )


@dataclass(frozen=True)
class DecodeLayout:
    """One token for each row. Tables are padded on the left, so all rows end in the last column."""

    tables: list[list[int]]
    tkv: list[int]
    left_pad: list[int]
    slots: list[int]

    @property
    def positions(self) -> list[int]:
        return [tkv - pad - 1 for tkv, pad in zip(self.tkv, self.left_pad, strict=True)]


def decode_layout(positions: Sequence[int], blocks: Sequence[list[int]]) -> DecodeLayout:
    """Lay out rows whose new tokens sit at `positions`. A row may own more blocks than it needs."""
    width = max(positions) // BLOCK_SIZE + 1
    layout = DecodeLayout([], [], [], [])
    for position, own in zip(positions, blocks, strict=True):
        last, offset = divmod(position, BLOCK_SIZE)
        pad_blocks = width - last - 1
        layout.tables.append([PAD_BLOCK] * pad_blocks + own[: last + 1])
        layout.left_pad.append(pad_blocks * BLOCK_SIZE)
        layout.tkv.append(pad_blocks * BLOCK_SIZE + position + 1)
        layout.slots.append(own[last] * BLOCK_SIZE + offset)
    return layout


def split_decode(layout: DecodeLayout, boundaries: Sequence[int]) -> list[DecodeLayout]:
    """Cut a batch before each of the rows `boundaries`, and pad each part to its own width."""
    parts = []
    for start, stop in pairwise([0, *boundaries, len(layout.tables)]):
        if start >= stop:
            raise ValueError(
                f"boundaries {list(boundaries)} leave an empty slice of {len(layout.tables)} rows"
            )
        surplus = min(layout.left_pad[start:stop])
        parts.append(
            DecodeLayout(
                tables=[table[surplus // BLOCK_SIZE :] for table in layout.tables[start:stop]],
                tkv=[tkv - surplus for tkv in layout.tkv[start:stop]],
                left_pad=[pad - surplus for pad in layout.left_pad[start:stop]],
                slots=layout.slots[start:stop],
            )
        )
    return parts


def fill_decode(layout: DecodeLayout, min_batch: int) -> DecodeLayout:
    """Repeat the last row, slot included, until the batch has `min_batch` rows."""
    missing = min_batch - len(layout.tables)
    if missing <= 0:
        return layout
    return DecodeLayout(
        tables=layout.tables + layout.tables[-1:] * missing,
        tkv=layout.tkv + layout.tkv[-1:] * missing,
        left_pad=layout.left_pad + layout.left_pad[-1:] * missing,
        slots=layout.slots + layout.slots[-1:] * missing,
    )


def micro_batch_boundaries(widths: Sequence[int], limits: PagedLimits) -> list[int]:
    """The cheapest way to cut rows into legal calls. `widths` are in blocks, and ascend.

    A call costs one read of the weights, plus its rows times its widest row.
    """
    rows = len(widths)
    volume = rows * widths[-1] * BLOCK_SIZE
    padding = volume - sum(widths) * BLOCK_SIZE
    if rows <= limits.rows_at(widths[-1]) and padding <= limits.call_cost:
        return []
    costs, cuts = [0], [0]  # for each number of leading rows: their least cost, and their last cut
    for stop, width in enumerate(widths, start=1):
        row_cost = width * BLOCK_SIZE
        first = max(stop - limits.rows_at(width), 0)
        options = [costs[start] + (stop - start) * row_cost for start in range(first, stop)]
        for size in range(1, min(limits.min_batch, len(options) + 1)):
            options[-size] += (limits.min_batch - size) * row_cost
        cheapest = min(options)
        costs.append(cheapest + limits.call_cost)
        cuts.append(first + options.index(cheapest))
    boundaries = []
    while rows := cuts[rows]:
        boundaries.append(rows)
    return boundaries[::-1]


def decode_volumes(widths: Sequence[int], limits: PagedLimits) -> list[int]:
    """The padded KV tokens of each call that these rows take. `widths` ascend."""
    edges = [0, *micro_batch_boundaries(widths, limits), len(widths)]
    return [
        max(stop - start, limits.min_batch) * widths[stop - 1] * BLOCK_SIZE
        for start, stop in pairwise(edges)
    ]


def spilled_rows(widths: Sequence[int], limits: PagedLimits) -> int:
    """How many rows must go, whichever they are, for the rest to need a call less.

    `widths` ascend. It is all of them if one call holds them.
    """
    rows = len(widths)
    while rows > (held := limits.rows_at(widths[rows - 1])):
        rows -= held
    return rows
