"""Process and operating-system services: errors, files, logging, progress, seeds, resources."""
