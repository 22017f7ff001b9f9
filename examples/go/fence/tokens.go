package fence

import (
	"bytes"
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
)

const maxToken = 16 << 10

var segments = base64.RawURLEncoding.Strict()

// ParseKey reads a public key as the coordinator prints it.
func ParseKey(text string) (ed25519.PublicKey, error) {
	encoded, found := strings.CutPrefix(text, "ed25519:")
	key, err := segments.DecodeString(encoded)
	if !found || err != nil || len(key) != ed25519.PublicKeySize {
		return nil, errors.New(`a public key is "ed25519:" and 43 base64url characters`)
	}
	return key, nil
}

func keyID(key ed25519.PublicKey) string {
	sum := sha256.Sum256(key)
	return hex.EncodeToString(sum[:16])
}

// binary is bytes in padded base64url, where encoding/json would use the standard alphabet.
type binary []byte

func (b binary) MarshalText() ([]byte, error) {
	return base64.URLEncoding.AppendEncode(nil, b), nil
}

func (b *binary) UnmarshalText(text []byte) (err error) {
	*b, err = base64.RawURLEncoding.AppendDecode(nil, bytes.TrimRight(text, "="))
	return err
}

type header struct {
	Algorithm   string          `json:"alg"`
	Critical    json.RawMessage `json:"crit,omitempty"`
	Certificate string          `json:"crt,omitempty"`
	Floor       uint64          `json:"floor,omitempty"`
	KeyID       string          `json:"kid"`
	Type        string          `json:"typ"`
}

// A kind of token has a name in its typ header, and an audience.
type kind struct{ name, audience string }

var (
	certificateKind = kind{"certificate", "coordinator:client"}
	grantKind       = kind{"grant", "coordinator:runtime"}
	proofKind       = kind{"proof", "coordinator:runtime:proof"}
	receiptKind     = kind{"receipt", "coordinator:cell"}
	activationKind  = kind{"activation", "coordinator:runtime:activation"}
)

func (k kind) typ() string { return "coordinator-" + k.name + "+jwt" }

// session names one ownership. Its fields are in the order in which a receipt has them.
type session struct {
	Version    int    `json:"v"`
	Cell       string `json:"cell"`
	Workspace  string `json:"workspace"`
	Sandbox    string `json:"sandbox"`
	Generation string `json:"generation"`
	Epoch      uint64 `json:"epoch"`
	Replica    string `json:"replica"`
}

// claims has every field that a fence reads from any kind of token.
type claims struct {
	session
	Audience       string `json:"aud"`
	Key            binary `json:"key"`
	Role           string `json:"role"`
	Serial         uint64 `json:"serial"`
	AuthEpoch      uint64 `json:"auth_epoch,string"`
	PolicyRevision uint32 `json:"policy_revision"`
	ReplicaKey     binary `json:"replica_key"`
	Expires        int64  `json:"exp"`
	Challenge      string `json:"challenge"`
	GrantDigest    binary `json:"grant_digest"`
	Nonce          binary `json:"nonce"`
}

func decodeSegment(segment string, into any) error {
	data, err := segments.DecodeString(segment)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}

// headerOf does not check the signature. It serves to choose a key.
func headerOf(k kind, token string) (found header, err error) {
	first, _, _ := strings.Cut(token, ".")
	if len(token) > maxToken || decodeSegment(first, &found) != nil {
		return found, fmt.Errorf("the %s is not a JWT", k.name)
	}
	if found.Algorithm != "EdDSA" || found.Critical != nil || found.Type != k.typ() {
		return found, fmt.Errorf("the token is not a %s", k.name)
	}
	return found, nil
}

func verify(k kind, token string, key []byte, cell string) (found claims, err error) {
	if _, err = headerOf(k, token); err != nil {
		return found, err
	}
	parts := strings.Split(token, ".")
	signature, err := segments.DecodeString(parts[len(parts)-1])
	if err != nil || len(parts) != 3 || len(key) != ed25519.PublicKeySize ||
		!ed25519.Verify(key, []byte(parts[0]+"."+parts[1]), signature) {
		return found, fmt.Errorf("the %s is not signed by the key that it needs", k.name)
	}
	if decodeSegment(parts[1], &found) != nil || found.Version != 1 || found.Audience != k.audience {
		return found, fmt.Errorf("the %s is malformed", k.name)
	}
	if found.Cell != cell {
		return found, fmt.Errorf("the %s is for another cell", k.name)
	}
	return found, nil
}

func sign(key ed25519.PrivateKey, head header, body any) (string, error) {
	head.Algorithm, head.KeyID = "EdDSA", keyID(key.Public().(ed25519.PublicKey))
	var parts []string
	for _, part := range []any{head, body} {
		data, err := json.Marshal(part)
		if err != nil {
			return "", err
		}
		parts = append(parts, segments.EncodeToString(data))
	}
	signed := strings.Join(parts, ".")
	return signed + "." + segments.EncodeToString(ed25519.Sign(key, []byte(signed))), nil
}
