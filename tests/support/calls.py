"""Seeing which calls a job made, from whichever process made them."""

# For the top of a job file.
NOTE_CALL = """
def note_call(what):
    with open("calls", "a") as file:
        file.write(f"{what}\\n")
"""


def take_calls(mr):
    """What was given to `note_call` since this was last asked."""
    path = mr.folder / "calls"
    calls = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return calls
