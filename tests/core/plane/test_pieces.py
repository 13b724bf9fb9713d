from hypothesis import given
from hypothesis import strategies as st

from paceline.plane.pieces import MIN_PIECE_BYTES, Piece, spans

STEP = MIN_PIECE_BYTES
DATA = bytes(range(251)) * (4 * STEP // 251 + 1)
places = st.builds(lambda step, off: max(0, step * STEP + off), st.integers(0, 3), st.integers(-2, 2))


@given(size=places, start=places, length=places)
def test_any_range_of_an_object_in_pieces_is_that_range_of_its_bytes(size, start, length):
    stored, whole = {}, DATA[:size]
    for place, offset in enumerate(range(0, max(size, 1), STEP)):
        key, name = Piece("save", 0, size, STEP, place).keys("jobs/job-1/attempt-1/save/0/data")
        stored[name] = whole[offset : offset + STEP]
    found = [stored[name][first:last] for name, first, last in spans(key, start, start + length)]
    assert b"".join(found) == whole[start : start + length]
