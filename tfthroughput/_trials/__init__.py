"""`try_settings`: times short runs of the user's own model under other settings.

data -> feeds.read_feed -> Feed -+
                                 +-> search -> Trial (a real `fit`) -> SettingsTable
model -> state.model_kept -------+
"""

from tfthroughput._trials.search import try_settings

__all__ = ["try_settings"]
