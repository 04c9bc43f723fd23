"""The server, who may use it, and its pages: a study's, the worklist and a ward's."""
