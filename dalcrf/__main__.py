"""`python -m dalcrf` runs the demo."""

from dalcrf._demo import main

if __name__ == "__main__":
    main()
