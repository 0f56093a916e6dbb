"""Running fetches on threads or processes, in order, within a bound."""
