"""The page of `tensorkeep report`. Names from a checkpoint are always HTML text, never part of a picture.

findings.py   reads the run once, and keeps what the page shows
grids.py      keeps each tensor's norm and change over the steps
rows.py       orders the keys, and groups them if there are too many
curves.py     gathers the metrics' curves, with logs.py for those logged between the saves
charts.py     draws a curve, with matplotlib
heat_maps.py  draws the grids, with matplotlib
table.py      lists the steps
document.py   puts the page together, from the pieces in markup.py and style.css
"""
