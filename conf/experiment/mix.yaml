# @package _global_
# A mixture to copy. As it stands, it reads book.txt and news.txt in data.path.
defaults:
  - /data@data.sources.book: lm_window # a line for each source: its name, and its kind
  - /data@data.sources.news: lm_window
  - override /data: mix
  - _self_

data:
  path: . # where the sources' paths start from
  sources:
    book:
      path: book.txt # any key of its kind
      weight: 3 # three steps in four; without weights, an epoch has every batch once
    news:
      path: news.txt
      weight: 1
