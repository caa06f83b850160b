"""It reads its arguments first, and gets torch only through its own modules, inside `main`."""

import argparse


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--name", default="trial")
    print(parser.parse_args().name)

    from src.project.loop import train

    train()


if __name__ == "__main__":
    main()
