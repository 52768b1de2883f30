class Listener: ...


connect = listen = None
