#pragma once

// The opcodes of pickle protocols 1 to 5.
namespace dtensor::checkpoint::opcode {

inline constexpr char kMark = '(';
inline constexpr char kEmptyTuple = ')';
inline constexpr char kStop = '.';
inline constexpr char kPop = '0';
inline constexpr char kPopMark = '1';
inline constexpr char kDup = '2';
inline constexpr char kBytes4 = 'B';
inline constexpr char kBytes1 = 'C';
inline constexpr char kFloat = 'G';
inline constexpr char kDecimalInt = 'I';
inline constexpr char kInt4 = 'J';
inline constexpr char kInt1 = 'K';
inline constexpr char kDecimalLong = 'L';
inline constexpr char kInt2 = 'M';
inline constexpr char kNone = 'N';
inline constexpr char kPersistentId = 'Q';
inline constexpr char kReduce = 'R';
inline constexpr char kOldString4 = 'T';
inline constexpr char kOldString1 = 'U';
inline constexpr char kString4 = 'X';
inline constexpr char kEmptyList = ']';
inline constexpr char kAppend = 'a';
inline constexpr char kBuild = 'b';
inline constexpr char kGlobal = 'c';
inline constexpr char kAppends = 'e';
inline constexpr char kGet1 = 'h';
inline constexpr char kGet4 = 'j';
inline constexpr char kPut1 = 'q';
inline constexpr char kPut4 = 'r';
inline constexpr char kSetItem = 's';
inline constexpr char kTuple = 't';
inline constexpr char kSetItems = 'u';
inline constexpr char kEmptyDict = '}';
inline constexpr char kProtocol = '\x80';
inline constexpr char kNewObject = '\x81';
inline constexpr char kTuple1 = '\x85';
inline constexpr char kTuple2 = '\x86';
inline constexpr char kTuple3 = '\x87';
inline constexpr char kTrue = '\x88';
inline constexpr char kFalse = '\x89';
inline constexpr char kLong1 = '\x8a';
inline constexpr char kLong4 = '\x8b';
inline constexpr char kString1 = '\x8c';
inline constexpr char kString8 = '\x8d';
inline constexpr char kBytes8 = '\x8e';
inline constexpr char kEmptySet = '\x8f';
inline constexpr char kAddItems = '\x90';
inline constexpr char kFrozenSet = '\x91';
inline constexpr char kNewObjectWithKeywords = '\x92';
inline constexpr char kStackGlobal = '\x93';
inline constexpr char kMemoize = '\x94';
inline constexpr char kFrame = '\x95';
inline constexpr char kByteArray8 = '\x96';

}  // namespace dtensor::checkpoint::opcode
