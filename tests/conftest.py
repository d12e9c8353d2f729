import gc
import signal

# A shell starts a background job with Ctrl-C ignored, and children inherit that. Some tests send a real one.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Graphs are many small objects with few cycles, and searching them at the usual pace takes a twentieth of the time.
gc.set_threshold(50_000)
