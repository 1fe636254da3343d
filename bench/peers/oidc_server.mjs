// oidc-provider on PostgreSQL, rotating a public client's refresh tokens and issuing ES256 access tokens.
import { writeFileSync } from "node:fs";
import { exportJWK, generateKeyPair } from "jose";
import Provider from "oidc-provider";
import pg from "pg";

const { PORT, DATABASE_URL, SEED_TOKENS_PATH } = process.env;
const resource = "https://api.example/mcp";
const pool = new pg.Pool({ connectionString: DATABASE_URL });
await pool.query("CREATE TABLE models (kind text, id text, payload jsonb, PRIMARY KEY (kind, id))");

class PostgresAdapter {
  constructor(kind) {
    this.runQuery = (name, text, ...values) => pool.query({ name, text, values: [kind, ...values] });
  }
  async upsert(id, payload) {
    await this.runQuery("upsert", "INSERT INTO models VALUES ($1, $2, $3) ON CONFLICT (kind, id) DO UPDATE SET payload = $3", id, payload);
  }
  async find(id) {
    return (await this.runQuery("find", "SELECT payload FROM models WHERE kind = $1 AND id = $2", id)).rows[0]?.payload;
  }
  async consume(id) {
    const consumed = { consumed: Math.floor(Date.now() / 1000) };
    await this.runQuery("consume", "UPDATE models SET payload = payload || $3 WHERE kind = $1 AND id = $2", id, consumed);
  }
}

const { privateKey } = await generateKeyPair("ES256", { extractable: true });
const provider = new Provider(`http://localhost:${PORT}`, {
  adapter: PostgresAdapter,
  jwks: { keys: [await exportJWK(privateKey)] },
  clients: [{
    client_id: "public",
    token_endpoint_auth_method: "none",
    grant_types: ["authorization_code", "refresh_token"],
    redirect_uris: ["https://app.example/callback"],
    id_token_signed_response_alg: "ES256",
  }],
  rotateRefreshToken: true,
  ttl: { AccessToken: 3600, RefreshToken: 86400, Grant: 86400 },
  findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
  features: {
    devInteractions: { enabled: false },
    resourceIndicators: {
      useGrantedResource: () => true,
      getResourceServerInfo: () => ({ scope: "read", accessTokenFormat: "jwt", jwt: { sign: { alg: "ES256" } } }),
    },
  },
});

const client = await provider.Client.find("public");
const refreshTokens = [];
for (let index = 0; index < 100; index++) {
  const grant = new provider.Grant({ accountId: `user${index}`, clientId: "public" });
  grant.addResourceScope(resource, "read");
  const fields = { accountId: grant.accountId, client, grantId: await grant.save(), scope: "read", resource };
  refreshTokens.push(await new provider.RefreshToken({ ...fields, gty: "authorization_code" }).save());
}
writeFileSync(SEED_TOKENS_PATH, JSON.stringify({ refresh: refreshTokens }));
provider.listen(PORT, "127.0.0.1");
