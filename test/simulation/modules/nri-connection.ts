// Stands in for the ttrpc connection in src/adapters/nri/connection.ts. wiring.ts calls the plugin's handlers.
export class RuntimeConnection {
  readonly isConnected = true;

  close(): void {}
}
