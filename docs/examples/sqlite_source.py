"""A source of one's own: an SQLite database with the table photos(image BLOB, kind TEXT).

python sqlite_source.py photos.db betons/photos
"""

import sqlite3
import sys

import fastload


class Photos:
    def __init__(self, path):
        # fastload reads from several threads, but from only one at a time.
        self.database = sqlite3.connect(path, check_same_thread=False)
        self.rows = [row for (row,) in self.database.execute("SELECT rowid FROM photos ORDER BY rowid")]
        # `convert` stores these names, and a label is a place in this list.
        self.classes = [kind for (kind,) in self.database.execute("SELECT DISTINCT kind FROM photos ORDER BY kind")]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        query = "SELECT image, kind FROM photos WHERE rowid = ?"
        image, kind = self.database.execute(query, (self.rows[index],)).fetchone()
        return image, self.classes.index(kind)


if __name__ == "__main__":
    database, out = sys.argv[1:]
    fastload.convert(Photos(database), out=out)
