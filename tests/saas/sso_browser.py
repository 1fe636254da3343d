"""The browser of an SSO user, which also signs the tokens that the operator's application would."""

import secrets
import time

import jwt

from gatelatch_auth.domain.provisioning import service as provisioning
from gatelatch_auth.domain.workspaces.service import list_memberships
from support.oauth import BrowserClient, get_redirect_query

SSO_SECRET = "the app's secret, which is long enough for any HMAC that a test tries"


def build_organization(role="member"):
    return {"id": secrets.token_hex(4), "name": "Acme", "role": role}


class SsoBrowser(BrowserClient):
    def __init__(self, instance, *organizations, sub=None):
        super().__init__(instance)
        self.instance, self.sub = instance, sub or secrets.token_hex(4)
        self.organizations = list(organizations)

    def create_token(self, key=SSO_SECRET, algorithm="HS256", next_path="/there", **overrides):
        redirect = self.get("/sign-in/handover/start", params={"next": next_path})
        claims = {
            "aud": self.instance.auth_url,
            "nonce": get_redirect_query(redirect)["nonce"],
            "iat": int(time.time()),
            "exp": int(time.time()) + 60,
            "sub": self.sub,
            "email": "customer@example.com",
            "organizations": self.organizations,
        }
        payload = {name: value for name, value in (claims | overrides).items() if value is not None}
        return jwt.encode(payload, key and jwt.Key.load(key, algorithm), algorithm)

    def submit_token(self, token):
        return self.get("/sign-in/handover", params={"token": token})

    def sign_in_with_sso(self, **overrides):
        response = self.submit_token(self.create_token(**overrides))
        assert response.status_code == 303, response.text
        return self

    @property
    def is_signed_in(self):
        return self.get("/sign-in?next=/there").headers["Location"] == "/there"

    @property
    def roles(self):
        """The user's role by external workspace ID, or None if the user does not exist."""
        with self.instance.open_auth_transaction():
            user = provisioning.find_external_user(self.sub)
            return user and {member.workspace.external_id: member.role for member in list_memberships(user)}
