"""From a run to one file that `serving` opens."""
