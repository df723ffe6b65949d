// Stands in for node:net, so that no history opens a socket.
import { EventEmitter } from "node:events";
import { current } from "../edges/current.ts";
import { systemError } from "../edges/disk.ts";

export { BlockList, isIP, isIPv6 } from "node:net";

export function connect() {
  const socket = Object.assign(new EventEmitter(), { _handle: { fd: 3 }, destroy() {} });
  void current.clock.call(() =>
    current.driver.pid ? socket.emit("connect") : socket.emit("error", systemError("ENOENT", "connect")),
  );
  return socket;
}
