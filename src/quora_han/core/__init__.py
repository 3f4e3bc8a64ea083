"""What every other package uses: errors, files, the log, settings and plug-ins."""
