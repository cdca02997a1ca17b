"""Run the studies of the post's claims."""

from benchmarks.studies import post

if __name__ == "__main__":
    post.main()
