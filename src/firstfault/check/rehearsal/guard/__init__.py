"""The part of a rehearsal that runs in the job's own Python, and ends the script in time.

It is copied to a temporary folder, and needs only Python 3.8. Until the script has imported a
library, it imports only what every Python has loaded, so that the user's own modules win as usual.
"""
