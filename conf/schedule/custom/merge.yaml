defaults:
  - /schedule/epochs@_here_
