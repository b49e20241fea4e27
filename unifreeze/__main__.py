"""`python -m unifreeze`."""

from unifreeze._cli import main

main(prog_name="unifreeze")
