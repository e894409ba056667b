defaults:
  - /schedule/none@_here_
