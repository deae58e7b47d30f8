"""Progress bars."""

from tqdm import tqdm


def make_progress_bar(description: str, text_count: int) -> tqdm:
    """Make a bar that appears only in long work. It is text, since a closed widget leaves an error in a notebook."""
    return tqdm(total=text_count, desc=description, unit=" texts", delay=2, leave=False)
