// The root class, strings and errors.
#include "misuse.h"
#include "objc_runtime.h"
#include "objects.h"

@implementation NSObject

+ (instancetype)alloc {
  return (__bridge_transfer id)standin::create_instance((__bridge void*)self);
}

+ (instancetype)new {
  return [[self alloc] init];
}

- (instancetype)init {
  return self;
}

- (BOOL)respondsToSelector:(SEL)selector {
  return standin::answers((__bridge void*)self, selector);
}

- (void)dealloc {
  standin::destroy_instance((__bridge void*)self);
}

@end

@implementation NSString {
  std::string _text;
}

+ (instancetype)stringWithUTF8String:(const char*)text {
  standin::expect(text != nullptr, "stringWithUTF8String: was given a null pointer");
  NSString* string = [self new];
  string->_text = text;
  return string;
}

- (const char*)UTF8String {
  return _text.c_str();
}

@end

@implementation NSError

- (NSInteger)code {
  return 0;
}

- (NSString*)localizedDescription {
  return [NSString stringWithUTF8String:"unknown error"];
}

@end

@implementation StandinError {
  NSString* _text;
  NSInteger _code;
}

+ (instancetype)errorWithText:(const std::string&)text code:(NSInteger)code {
  StandinError* error = [self new];
  error->_code = code;
  error->_text = [NSString stringWithUTF8String:text.c_str()];
  return error;
}

- (NSInteger)code {
  return _code;
}

- (NSString*)localizedDescription {
  return _text;
}

@end
